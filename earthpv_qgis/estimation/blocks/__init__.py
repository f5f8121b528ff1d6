"""Estimates from samples of blocks: block reviews, off-footprint checks and random quadrats."""
