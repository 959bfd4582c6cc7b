# Thirty consecutive electron micrographs of a Drosophila nerve cord: the training set of the ISBI
# 2012 challenge, labelled by Cardona et al., PLoS Biology 8, e1000502 (2010). They are the folders
# image/ and label/ in data/membrane/train of https://github.com/zhixuhao/unet (MIT), commit
# b45af4d458437d8281cc218a07fd4380818ece4a. Set `path` to the folder that holds those two.
#   snakemake infer_membrane --configfile config/examples/membrane.yaml
datasets:
  membrane:
    files:
      slices: {path: ../shared/data/membrane}
    fields:
      image: {file: slices, members: "image/*.png"}
      label: {file: slices, members: "label/*.png"}
    prepare:
      # The cells are white in these masks, and the membranes black.
      - classes: {values: [255, 0]}
    # Neighbouring slices are similar, so a random split would inflate the scores.
    split: {by: range, train: [0, 21], val: [21, 24], test: [24, 30]}

experiments:
  membrane:
    dataset: membrane
    model: {name: unet, width: 8, depth: 4, image_shape: 256}
    train: {epochs: 100, batch_size: 2, lr: 5.0e-3, seed: 0, schedule: one_cycle, checkpoint_every_s: 30}
