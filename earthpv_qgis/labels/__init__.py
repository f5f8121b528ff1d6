"""Mapped installations, quadrats, their declarations and their checks."""
