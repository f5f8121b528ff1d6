"""Change detection between two composites."""
