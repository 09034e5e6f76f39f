"""Running only the live entries of a ragged panel."""
