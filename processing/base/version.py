"""The package's version. It sits in the lowest layer because records and the cache carry it."""

VERSION = "0.1.0"
