"""Sites with time axes and dead entries, and how they appear in a NumPyro trace.

An *entry* is one element of a site's batch shape, time axes included. It is *live* if the Python
program would have reached it, and *dead* otherwise.
"""
