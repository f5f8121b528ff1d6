"""Forecasts of the interval that further work would give."""
