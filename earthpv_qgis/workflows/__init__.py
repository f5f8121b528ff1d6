"""The documented job functions. Each checks its arguments and calls a feature package."""
