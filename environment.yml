# From this folder: conda env create -f environment.yml && conda activate fxlab
name: fxlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      # conda-forge has no torch 2.11, so it comes from PyPI, at the version in constraints.txt.
      - --constraint constraints.txt
      - --editable .
