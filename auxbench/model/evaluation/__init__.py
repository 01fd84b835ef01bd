"""Scoring of methods on episodes, and the result records."""
