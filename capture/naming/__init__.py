"""Finding a module's path while it runs, whatever its framework."""
