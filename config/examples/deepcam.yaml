# DeepCAM's recipe: a DeepLabv3+ that finds tropical cyclones and atmospheric rivers in climate
# fields (Kurth et al., SC 2018, arXiv:1810.01993), trained as in the MLPerf HPC benchmark: LAMB, a
# warm-up and then milestones, a class-weighted loss, and a stop once the IoU reaches 0.82.
# The data is generated and the network is small, so that it takes about a minute on a CPU. The
# time to the target is not comparable with MLPerf's.
#   snakemake infer_deepcam --configfile config/examples/deepcam.yaml
datasets:
  deepcam:
    python:
      name: config/examples/deepcam/climate.py:Snapshots
      params: {count: 320, rows: 32, columns: 48}
    split: {by: random, val: 0.1, test: 0.1}

experiments:
  deepcam:
    dataset: deepcam
    model:
      name: config/examples/deepcam/network.py:DeepLab
      params: {width: 16}
      loss:
        name: config/examples/deepcam/loss.py:weighted_cross_entropy
        # Of background, cyclone and river pixels.
        params: {frequencies: [0.94, 0.01, 0.05]}
    train:
      epochs: 30
      batch_size: 8
      micro_batch_size: 4  # batch norm's group, so one rank or two can train it
      optimizer: config/examples/deepcam/lamb.py:Lamb
      lr: 2.0e-2
      weight_decay: 1.0e-2
      warmup_steps: 32
      schedule: milestones
      milestones: [5, 15]
      decay_factor: 0.1
      metrics:
        iou:
          name: torchmetrics.classification:MulticlassJaccardIndex
          params: {num_classes: 3}
      monitor: iou
      mode: max
      target: 0.82
