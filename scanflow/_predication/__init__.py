"""Evaluating code that may be dead, so that it reaches no value and no derivative."""
