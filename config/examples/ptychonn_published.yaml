# The data, preparation, split and schedule of Cherukara et al., Appl. Phys. Lett. 117, 044103 (2020).
#   snakemake infer_ptychonn_published --configfile config/examples/ptychonn_published.yaml
datasets:
  ptychonn_published:
    files:
      diffraction:
        url: https://huggingface.co/datasets/mcherukara/PtychoNN_data/resolve/main/20191008_39_diff.npz
        size: 588494609
        sha256: ac298377ea7885902a91ba098bd00307518743c47a5d57396e435f31e0f9beca
      labels:
        url: https://huggingface.co/datasets/mcherukara/PtychoNN_data/resolve/main/20191008_39_amp_pha_10nm_full.npy
        size: 849379456
        sha256: 2f0740e8aeb1d3866d6dfecd58e4d4aa5553e0ca53fe1ebbf6df1e82271d6395
    fields:
      frames: {file: diffraction, member: arr_0}  # 161×161×256×256
      labels: {file: labels}                      # 161×161×64×64, complex
      positions: {raster_step_px: 3}
    geometry: {pixel_size_m: 1.0e-8}
    prepare:
      - crop: {margin: 32}
      - resize: {size: 64}
      - threshold: {below: 3}
    # Train on the first 100 scan lines, except their last 805 frames, which are for validation.
    # Test on the bottom right 60×60 points.
    split:
      by: range
      train: [0, 15295]
      val: [15295, 16100]
      test: [[101, 161], [101, 161]]

experiments:
  ptychonn_published:
    dataset: ptychonn_published
    model: {name: ptychonn, design: published, width: 32, input: counts, phase: absolute, init: torch}
    train: {epochs: 60, batch_size: 64, lr: 1.0e-3, schedule: cyclic, half_cycle_epochs: 6}
    # The paper has no refinement. Its frames are cropped and its labels have their own pixel size,
    # so there may be no probe that fits both. The misfit is reported, but does not stop the run.
    infer: {stitch_px: 12, refine: false, max_misfit: 100}
