"""Benchmark drivers, run as `python -m benchmarks.NAME`; docs/benchmarks.md describes them."""
