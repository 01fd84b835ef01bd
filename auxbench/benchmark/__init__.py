"""Benchmark definitions, their pruning levels, and the nearest pool classes of each target class."""
