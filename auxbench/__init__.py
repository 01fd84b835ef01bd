"""Few-shot image classification with auxiliary data."""

__version__ = "0.2.0"
