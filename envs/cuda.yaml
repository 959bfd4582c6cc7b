# As cpu.yaml, with CUDA 13: driver 580 or later, and Turing (T4) or a later GPU. torch comes by
# pip, whose build brings its own CUDA libraries and installs on a login node that has no GPU.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - charset-normalizer>=3.4,<4
  - fsspec>=2026.9
  - h5py>=3.16,<4
  - hdf5plugin>=5
  - jinja2=3.1
  - matplotlib-base>=3.9,<4
  - numpy>=2.4.5,<3
  - pandas>=2.3.3,<4
  - pillow>=11
  - pooch>=1.9,<2
  - psutil>=6
  - pydantic>=2.11,<3
  - pyyaml>=6.0.3,<7
  - requests>=2.32.3,<3
  - safetensors>=0.4.3
  - scikit-image>=0.24,<1
  - scipy>=1.15,<2
  - threadpoolctl>=3.5,<4
  - tifffile>=2024.8.30
  - tqdm>=4.66,<5
  - urllib3>=2.6,<3
  - zstandard>=0.23
  - pip
  - pip:
      - torch==2.13.0
      # From conda-forge, torchmetrics would bring a CPU build of torch.
      - torchmetrics==1.9.0
      - tensorboard>=2.18,<3
      - zlib-ng>=1.0
