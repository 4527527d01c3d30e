"""The machinery behind `solve`."""
