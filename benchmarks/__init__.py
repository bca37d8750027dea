"""Benchmarks. `python -m benchmarks [NAME...]` runs each module here that has a `main`."""
