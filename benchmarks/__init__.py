"""Speed comparisons with reference implementations. `make bench` runs them, and docs/speed.md describes the method."""
