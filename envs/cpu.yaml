# The jobs' libraries under --sdm conda. longhaul itself comes from the Snakemake that runs them.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu=2.13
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
  - torchmetrics=1.9.0
  - tqdm>=4.66,<5
  - urllib3>=2.6,<3
  - zstandard>=0.23
  # Downloads run here, and an extra cannot be added to an environment that Snakemake builds.
  # gcsfs is left out: conda-forge has none that agrees with this torch on protobuf.
  - adlfs>=2024.12
  - paramiko>=3.5
  - s3fs>=2026.9
  # From PyPI, since conda-forge's protobuf for Python conflicts with this torch's libprotobuf.
  - pip
  - pip:
      - tensorboard>=2.18,<3
      - zlib-ng>=1.0
