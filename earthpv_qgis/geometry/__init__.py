"""WKB, footprints, grids, zonal weights and spatial joins. This package does no I/O."""
