"""Tokenizer files into one vocabulary type, with a loader for each format."""
