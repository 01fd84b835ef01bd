"""The config of each command. Each field is the only declaration of an option: its type, constraints, default and help.

A field has the name of its flag. A default of None is resolved later, from the benchmark or the workspace. Configs
are stored with `asdict`, so field names are part of the file formats.
"""
