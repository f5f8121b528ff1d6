# The development environment: QGIS, the plugin's libraries, and the test tools.
name: earthpv
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - qgis=3.44
  - sqlite>=3.45
  - libopenblas
  - numpy
  - scipy
  - shapely>=2
  - rasterio
  - geopandas
  - pyogrio
  - pyarrow
  - matplotlib-base
  - jinja2
  - defusedxml
  - requests
  - dask
  - distributed
  - pytest
  - pytest-qt
  - pytest-xdist
  - hypothesis
  - scikit-learn
  - mypy
  - ruff
  - python-build
  - hatchling
  - pip
  - pip:
      - pytest-qgis
      - exactextract
