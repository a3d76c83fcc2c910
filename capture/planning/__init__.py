"""Compiling a function for hardware that is not here."""
