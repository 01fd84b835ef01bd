"""The class similarities that need torch. They share a registry with those of `taxonomy/similarity/`."""
