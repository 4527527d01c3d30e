"""Universal differential equations: models, solving, fitting and prediction."""
