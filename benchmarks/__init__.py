"""scanflow against its peers, as ratios measured in one run. See `python -m benchmarks --help`."""
