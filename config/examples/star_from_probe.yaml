# A model that is ready before the scan is taken: it trains on random objects and the probe alone. It
# then images the measured Siemens star from the tests of Argonne's tike (BSD-3-Clause).
#   snakemake infer_star_from_probe --configfile config/examples/star_from_probe.yaml
datasets:
  star_from_probe:
    files:
      scan:
        url: https://raw.githubusercontent.com/AdvancedPhotonSource/tike/8e1f93724921be1a443edccc669b4c88ae4a9b6a/tests/data/siemens-star-small.npz.bz2
        sha256: dbce7715c1d4a7c28a48f684dacc7d343fbc5d06fe993d6ea31714ffb5c68d3d
    fields:
      frames: {file: scan, member: data}
      positions: {file: scan, member: scan}
    prepare:
      - fftshift
      # At a beamline, the probe comes from an earlier scan with the same beam. This file's probe is
      # only an initial guess from another beam, so the top of the scan stands in for that earlier
      # scan. Only the probe of this reconstruction is used.
      - reconstruct: {probe: {file: scan, member: probe}, rows: [0, 0.35], passes: 24}
      - synthesise: {probe: reconstructed, count: 24000, size: 48, photons: [1.0e+5, 3.0e+6], defocus_px: [-3, 3]}
      - crop: {size: 96}

experiments:
  star_from_probe:
    dataset: star_from_probe
    model: {name: ptychonn}
    train: {epochs: 3, batch_size: 32, lr: 2.0e-3, seed: 0, schedule: one_cycle}
