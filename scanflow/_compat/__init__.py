"""Every unstable JAX name and every private NumPyro name, each behind one module."""
