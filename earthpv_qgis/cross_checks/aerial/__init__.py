"""Detection of panels on aerial imagery."""
