"""Readers turn a file into records. They know nothing of counts or reports."""
