"""One host's trace as single events: what ran when, for which module and step."""
