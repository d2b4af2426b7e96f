"""A run directory on disk. docs/reference/run-format.md describes the files."""
