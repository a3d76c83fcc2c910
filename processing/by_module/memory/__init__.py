"""Which module holds a program's memory at its peak."""
