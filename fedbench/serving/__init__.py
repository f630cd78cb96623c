"""Use the predictors of a finished run."""
