# As cpu.yaml, with CUDA. torch comes by pip, whose build brings its own CUDA libraries and
# installs on a login node that has no GPU.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - charset-normalizer>=3.4,<4
  - fsspec>=2025.1
  - h5py>=3.16,<4
  - hdf5plugin>=5
  - jinja2=3.1
  - matplotlib-base>=3.9,<4
  - numpy=2
  - pandas>=2.2,<4
  - pillow>=11
  - pooch>=1.9,<2
  - psutil>=6
  - pydantic>=2.9,<3
  - pyyaml=6
  - requests>=2.32,<3
  - safetensors>=0.4.3
  - scikit-image>=0.24,<1
  - scipy>=1.15,<2
  - threadpoolctl=3
  - tifffile>=2024.8.30
  - tqdm=4
  - urllib3>=2.6,<3
  - zstandard>=0.23
  - pip
  - pip:
      - torch==2.13.0
      # From conda-forge, torchmetrics would bring a CPU build of torch.
      - torchmetrics==1.9.0
      - tensorboard>=2.18,<3
