# conda env create -f environment.yml, from this folder
name: workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  # The Diffrax on conda-forge is too old, so the whole JAX stack comes through pip.
  - pip:
      - --constraint constraints.txt
      - jax[cuda12]; sys_platform == "linux"
      - jax; sys_platform != "linux"
      - --editable .[lab,dev]
