# Three demo experiments, on simulated data. Replace them with your own, or override parts of this
# file with --configfile. The manual lists every key; `longhaul init` prints where it is installed.
store: store      # the cache of every task's output
results: results  # copies of the current config's results

datasets:
  ptychonn:
    files:
      scan:
        simulate: {name: ptychography, grid: [56, 56], step_px: 5, frame_px: 64}
    fields:
      frames: {file: scan, member: frames}
      positions: {file: scan, member: positions}
    prepare:
      - patches: {image: {file: scan, member: object}, size: 64}
    split: {by: region, test: 0.4, gap_px: 32, val: 0.1}
  autophasenn:
    files:
      crystals:
        simulate: {name: crystals, count: 900}
    fields:
      diffraction: {file: crystals, members: "*"}
    prepare:
      - upsample: {size: 64}
    split: {by: random, val: 0.05, test: 0.1}
    samples_per_part: 64
  unet:
    files:
      cells:
        simulate: {name: cells, count: 200, size: 128}
    fields:
      image: {file: cells, members: "image/*"}
      label: {file: cells, members: "label/*"}
    split: {by: random, val: 0.1, test: 0.1}

experiments:
  ptychonn:
    dataset: ptychonn
    model: {name: ptychonn}
    train: {epochs: 12, batch_size: 32, lr: 2.0e-3, seed: 0, schedule: one_cycle}
  autophasenn:
    dataset: autophasenn
    model: {name: autophasenn, design: compact, width: 8, down: stride, scale: energy, error: chi2}
    train: {epochs: 10, batch_size: 8, lr: 1.5e-3, seed: 0, schedule: one_cycle}
    infer:
      refine: {volumes: 16, random_start: true}
  unet:
    dataset: unet
    model: {name: unet, width: 8, depth: 3, image_shape: 64, num_classes: 3}
    train: {epochs: 30, batch_size: 8, lr: 1.0e-2, seed: 0, schedule: one_cycle}
