"""Land-cover classification of NDVI time series."""
