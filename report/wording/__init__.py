"""Figures, findings and verdicts in the words that every output uses."""
