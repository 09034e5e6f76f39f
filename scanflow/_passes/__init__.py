"""Rewrites that take a `Loop` and give a `Loop`."""
