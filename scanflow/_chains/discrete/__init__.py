"""Summing out the discrete latents of a loop, by variable elimination and the forward algorithm."""
