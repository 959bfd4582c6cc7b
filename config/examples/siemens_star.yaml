# A measured X-ray scan of a Siemens star, from the tests of Argonne's tike (BSD-3-Clause).
#   snakemake infer_siemens_star --configfile config/examples/siemens_star.yaml
datasets:
  siemens_star:
    files:
      scan:
        url: https://raw.githubusercontent.com/AdvancedPhotonSource/tike/8e1f93724921be1a443edccc669b4c88ae4a9b6a/tests/data/siemens-star-small.npz.bz2
        sha256: dbce7715c1d4a7c28a48f684dacc7d343fbc5d06fe993d6ea31714ffb5c68d3d
    fields:
      frames: {file: scan, member: data}
      positions: {file: scan, member: scan}
    prepare:
      - fftshift
      # The labels come from the first 60% of the rows alone.
      - reconstruct: {probe: {file: scan, member: probe}, rows: [0, 0.6], passes: 24}
      - patches: {size: 32}
      # About 280 measured frames are too few to train on, so simulate more. Shrunken patches
      # teach the network fine detail.
      - synthesise: {count: 8000, zoom: [0.4, 1.3]}
      # The network sees the bright middle of each frame.
      - crop: {size: 64}
    split: {by: region, test: 0.4, gap_px: 32, val: 0.1}

experiments:
  siemens_star:
    dataset: siemens_star
    model: {name: ptychonn, design: separable}
    train: {epochs: 3, batch_size: 32, lr: 4.0e-3, seed: 0, schedule: one_cycle}
