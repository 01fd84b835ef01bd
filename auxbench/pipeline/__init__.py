"""Pipelines: experiments that are defined in TOML files."""
