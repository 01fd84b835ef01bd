"""Detectors for the layouts that published data sets are distributed in.

Each module exports `detect_layout(directory, relative_path, options)`. It yields the `ClassSource` or
`SequentialArchive` objects of a data set rooted at `directory`, or nothing if `directory` has another layout.
`relative_path` is the path of `directory` within the source, and `options` is a `ScanOptions`.
"""
