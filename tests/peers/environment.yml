# The peers that Guardbit is compared with, and the Python linters. `./run` installs these.
channels: [conda-forge]
dependencies:
  - python=3.13
  - pytorch-cpu
  - transformers
  - peft
  - tokenizers
  - ml_dtypes
  - libopenblas
  - nanobind
  - nbclient
  - ipykernel
  - pandas
  - pyarrow
  - pytest
  - ruff
  - mypy
  - pip
  # TRL is here for its copies of published chat templates, and for `datasets`.
  - pip: [gfloat==0.5.2, torchao==0.18.0, bitsandbytes==0.50.2, trl==1.20.0]
