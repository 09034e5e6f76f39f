"""Dataflow graphs, and what can be proved about them. Nothing here knows of sites or loops."""
