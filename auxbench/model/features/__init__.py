"""Extraction and caching of feature maps, and their assembly into episode batches."""
