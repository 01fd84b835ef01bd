"""The standard data sets: one `DatasetSpec` each, and their packaged tables."""
