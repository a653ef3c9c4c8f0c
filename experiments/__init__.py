"""Benchmarks. Run one from the checkout as `python -m experiments.NAME`; it writes under results/."""
