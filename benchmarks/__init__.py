"""Benchmarks. Importing the plugin first loads GDAL before pyarrow."""

import earthpv_qgis  # noqa: F401
