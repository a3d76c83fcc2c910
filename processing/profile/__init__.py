"""The one model behind every output, and the queries on it."""
