"""Jobs that run cross-checks."""
