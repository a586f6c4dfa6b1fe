# From the repository's root: micromamba create -f environment.yml   (or conda env create -f ...)
# pip brings torch, since its Linux wheels are the CUDA builds.
name: numerics-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - torch==2.13.0
      - -e .[notebook]
