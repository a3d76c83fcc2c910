"""One reader per backend. Each turns an xplane's events into the same `Activity`."""
