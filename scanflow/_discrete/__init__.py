"""Summing out and decoding the discrete latents of a loop."""
