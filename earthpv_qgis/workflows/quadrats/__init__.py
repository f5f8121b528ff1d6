"""Jobs that suggest, check and import quadrats."""
