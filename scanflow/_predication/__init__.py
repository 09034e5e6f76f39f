"""Evaluating code that may be dead, without letting it affect any live value or derivative."""
