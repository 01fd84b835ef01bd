"""Readers for image sources: directories, archives and pickles, on disk or at a URL."""
