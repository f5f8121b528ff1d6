"""The Results tab, for the analyst."""
