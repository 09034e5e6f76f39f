"""Kalman filtering and whitening for the normal latents of a loop."""
