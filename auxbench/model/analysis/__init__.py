"""Inspection of a trained masking module: mutual information and the image gallery."""
