"""The control-flow primitives."""
