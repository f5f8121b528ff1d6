"""Readers of the optional inputs of `capacity`."""
