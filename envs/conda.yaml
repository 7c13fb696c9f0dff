channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - binutils
  - cxx-compiler
  - pip
  - pip:
      - -r requirements.txt
