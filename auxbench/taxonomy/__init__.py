"""The WordNet graph, pruning, and class similarity."""
