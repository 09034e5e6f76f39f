"""The only modules that use unstable parts of JAX, private parts of NumPyro, or Python's frames."""
