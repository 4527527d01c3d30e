"""The machinery behind `fit` and `predict`. docs/how-the-fit-works.md is its map."""
