"""Reproducible random sampling and confidence intervals."""
