"""Simulated worlds with a known truth, and the demo study."""
