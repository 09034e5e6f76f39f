"""`fit`: from a model and its data to a converged posterior."""
