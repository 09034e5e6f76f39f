"""Python functions as dataflow graphs, and their evaluation under masks. Knows no sites."""
