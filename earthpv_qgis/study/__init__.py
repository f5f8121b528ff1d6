"""A study's settings, pipeline, merge, history and work packages."""
