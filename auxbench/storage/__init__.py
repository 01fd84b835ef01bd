"""Local and remote files: atomic writes, fingerprints, locks and downloads."""
