"""Runs a staged step over time, by the cheapest exact method. Knows no sites."""
