"""The dashboard's server side: each view's data, and the one-file page."""
