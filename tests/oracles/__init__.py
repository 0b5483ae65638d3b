"""Independent solvers, which share no method with the package."""
