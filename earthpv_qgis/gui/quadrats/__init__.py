"""The Quadrats tab, for mappers."""
