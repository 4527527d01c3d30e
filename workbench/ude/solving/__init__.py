"""The implementation of `solve`."""
