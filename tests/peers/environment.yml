# The peers that Guardbit is compared with, and the Python linters. `./run` installs these.
channels: [conda-forge]
dependencies:
  - python=3.13
  - pytorch-cpu
  - ml_dtypes
  - libopenblas
  - nanobind
  - nbclient
  - ipykernel
  - pandas
  - pyarrow
  - pytest
  - pytest-xdist
  - ruff
  - mypy
  # For the docs' site, and the course's pictures.
  - sphinx
  - myst-parser
  - furo
  - matplotlib-base
  - pip
  # The newest PyTorch needs Python 3.13, for which conda-forge has only an older transformers.
  # TRL is here for its copies of published chat templates, and for `datasets`.
  - pip:
      [transformers==5.17.0, peft==0.18.1, gfloat==0.5.2, torchao==0.18.0, bitsandbytes==0.50.2, trl==1.20.0,
       compressed-tensors==0.21.0]
