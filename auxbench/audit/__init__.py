"""The leakage audit, and the explanation of why a pool class is pruned."""
