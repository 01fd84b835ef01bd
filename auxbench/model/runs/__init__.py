"""Stored training runs: checkpoints, their history, selection and staleness."""
