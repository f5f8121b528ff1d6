"""Jobs that draw, import and export reviews."""
