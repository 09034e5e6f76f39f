"""Tracing a step or a branch under the handlers in force: the mechanism all primitives share."""
