"""Sentinel-2 bands, rasters, STAC catalogues and compositing."""
