# The simulated gold crystals and the noisy recipe of Yao et al., npj Comput. Mater. 8, 124 (2022).
# The list names 54,028 files, 14 GB in all. Upsampled, they take 170 GB: docs/datasets.md shows how
# to upsample while loading instead.
#   snakemake infer_autophasenn_published --configfile config/examples/autophasenn_published.yaml
datasets:
  autophasenn_published:
    files:
      volumes:
        url: https://raw.githubusercontent.com/YudongYao/AutoPhaseNN/3375cf98206a83f329faaf4c74eed924f3f4a2fe/TF2/aicdi_data.txt
        sha256: d9a060fe396162055dc353ca1d037518e514aa477065a631d74116a65e445a1c
        list: true
        # limit: 2000  # to start with; raising it downloads and prepares only the new files
    fields:
      diffraction: {file: volumes, members: "*"}  # 32×32×32, complex
    prepare:
      - upsample: {recipe: noisy, size: 64}
    split: {by: random, val: 0.1, test: 0}

experiments:
  autophasenn_published:
    dataset: autophasenn_published
    model: {name: autophasenn}
    # The paper trained on 8 GPUs: add precision: fp16 and micro_batch_size: 2 here, and
    # resources: {gpus: 8}.
    train: {batch_size: 16}
