"""XLA's compiled programs: reading them, and printing an instruction."""
