"""A run directory on disk. docs/run-format.md describes the files."""
