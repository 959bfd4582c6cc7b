# config/README.md leads to every key. Lay your own file over this one with --configfile.
store: store
results: results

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

experiments:
  ptychonn:
    dataset: ptychonn
    model: {name: ptychonn, width: 8}
    train: {epochs: 12, batch_size: 16, lr: 2.0e-3, seed: 0, schedule: one_cycle}
