"""Benchmarks. `python -m benchmarks` runs the comparison with other ways of saving."""
