"""Worker processes, progress reporting, registries and plug-in loading."""
