# A rocking curve from beamline 34-ID-C of the Advanced Photon Source, from the examples of cohere
# (UChicago Argonne, a BSD-style licence). The network trains on simulated crystals, and its
# prediction is refined. The result goes to results/measured_crystal/measured_crystal/.
#   snakemake infer_measured_crystal --configfile config/examples/measured_crystal.yaml
datasets:
  measured_crystal:
    files:
      # 201 TIFFs, one per angle, pinned by the commit in their URL. The `path` of a folder or an
      # archive, or an archive's `url`, works too.
      scan:
        url: https://raw.githubusercontent.com/AdvancedPhotonSource/cohere-ui/43097f06d2af65896dfe52dca4f6179a75d0f169/example_data/AD34idcTIM2_example/Staff20-1a_S0054/Staff20-1a_S0054_{00000..00200}.tif
      dark:
        url: https://raw.githubusercontent.com/AdvancedPhotonSource/cohere-ui/43097f06d2af65896dfe52dca4f6179a75d0f169/example_data/dark.tif
        sha256: 00d0a259f12bda39ea79b1a84eb035e17be77b75a688759971eaea196f438eda
      white:
        url: https://raw.githubusercontent.com/AdvancedPhotonSource/cohere-ui/43097f06d2af65896dfe52dca4f6179a75d0f169/example_data/whitefield.tif
        sha256: 5527a0fe70e1d05fa5d15457ac5c2baffe8ae7795fbef4c46e4a72ae7d4b6b5c
    fields:
      intensity: {file: scan, members: "*"}
    prepare:
      # The frames are the first 256 rows and columns of a 512×512 detector.
      - flat_field: {dark: {file: dark}, white: {file: white}, corner: [0, 0]}
    geometry:
      energy_kev: 9
      distance_m: 0.5
      detector_pixel_m: 55.0e-6
      delta_deg: 32.174
      gamma_deg: 12.6346
      rocking_step_deg: 0.005
  measured_crystal_training:
    files:
      crystals:
        simulate: {name: crystals, count: 200}
    fields:
      diffraction: {file: crystals, members: "*"}
    prepare:
      - upsample: {size: 64}
    split: {by: random, val: 0.05, test: 0.05}
    samples_per_part: 64

experiments:
  measured_crystal:
    dataset: measured_crystal_training
    model: {name: autophasenn, design: compact, width: 8, down: stride, scale: energy, error: chi2}
    train: {epochs: 3, batch_size: 8, lr: 1.5e-3, seed: 0, schedule: one_cycle}
    infer:
      datasets: [measured_crystal]
      # `volumes: 1` refines only one simulated crystal. Measured crystals are always refined.
      refine: {cycles: 8, average: 5, volumes: 1}
