"""Errors, progress, enums, array types, intervals, job options and parallel execution."""
