# A model that is ready before its scan: it learns from the probe alone, on random objects, and then
# images the measured Siemens star from the tests of Argonne's tike (BSD-3-Clause).
#   snakemake infer_star_from_probe --configfile config/examples/star_from_probe.yaml
datasets:
  star_from_probe:
    files:
      scan:
        url: https://raw.githubusercontent.com/AdvancedPhotonSource/tike/8e1f93724921be1a443edccc669b4c88ae4a9b6a/tests/data/siemens-star-small.npz.bz2
        sha256: dbce7715c1d4a7c28a48f684dacc7d343fbc5d06fe993d6ea31714ffb5c68d3d
    # Only inference reads these. At a beamline the probe has a file of its own, and the scan's need
    # not exist until then.
    fields:
      frames: {file: scan, member: data}
      positions: {file: scan, member: scan}
    prepare:
      - fftshift
      # Only to score the picture against.
      - reconstruct: {probe: {file: scan, member: probe}}
      - synthesise: {probe: {file: scan, member: probe}, count: 24000, size: 32}
      - bin: {factor: 2}

experiments:
  star_from_probe:
    dataset: star_from_probe
    model: {name: ptychonn}
    train: {epochs: 4, batch_size: 32, lr: 2.0e-3, seed: 0, schedule: one_cycle}
