"""Changes that a plan makes to a step while it traces it, and the edits that would do the same."""
