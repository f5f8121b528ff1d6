"""Dock pages of the cross-checks."""
