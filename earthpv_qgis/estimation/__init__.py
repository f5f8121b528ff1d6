"""Capacity estimates for the whole area and for small areas, and their reports."""
