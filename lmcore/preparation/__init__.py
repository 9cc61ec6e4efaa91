"""One run of `prepare`: the work that remains at each stage, and the version it ends in."""
