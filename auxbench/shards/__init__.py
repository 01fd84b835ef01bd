"""WebDataset shards: one tar file per class, and an index for random access to any image."""
