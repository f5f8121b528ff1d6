"""Checks of the scores against other imagery. Only this package imports PyTorch."""
