"""The parts of benchmarks.review."""
