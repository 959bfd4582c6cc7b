# A graph network: SchNet (Schütt et al., NeurIPS 2017) learns the energy of generated molecules.
# The network, Adam, the batch size and the weight average follow the paper. Unlike it, this uses a
# 5 Å cutoff, fewer radial basis functions and a short cosine schedule, and it fits no forces.
#   snakemake infer_schnet --configfile config/examples/schnet.yaml
datasets:
  schnet:
    python:
      name: config/examples/schnet/molecules.py:Molecules
      params: {count: 600, conformers: 4}
      ragged: {z: 0, pos: 0}
    prepare:
      - config/examples/schnet/molecules.py:neighbours:
          {field: pos, into: edge_index, ragged: {edge_index: 1}, params: {cutoff: 5.0}}
    # A molecule's conformers are nearly alike, so a random split would inflate the scores.
    split: {by: group, group: molecule, val: 0.1, test: 0.1}

experiments:
  schnet:
    dataset: schnet
    model:
      name: config/examples/schnet/network.py:SchNet
      params: {features: 64, interactions: 3, cutoff: 5.0}
      input: [z, pos, edge_index, z_owner, z_ptr]
      target: energy
    train:
      epochs: 20
      batch_size: 32
      micro_batch_size: 16    # so that two ranks can share a batch
      lr: 1.0e-3
      schedule: cosine
      ema_decay: 0.99
