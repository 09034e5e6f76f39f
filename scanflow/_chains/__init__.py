"""Latent series that are summed out, integrated out or given new coordinates."""
