"""The Review tab, for validators."""
