"""Standard errors, intervals and cross-validation."""
