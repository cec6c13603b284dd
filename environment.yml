# conda env create -f environment.yml, from this folder
name: tokenmill
channels:
  - conda-forge
dependencies:
  - python=3.11
  - cxx-compiler # for torch.compile
  - pip
  - pip:
      - --constraint requirements.lock
      - --editable .[dev]
