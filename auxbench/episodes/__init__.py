"""Deterministic few-shot episodes, represented as arrays of global image indices into the shards."""
