"""`Posterior`, which does everything after the fit."""
