"""Figures into terminal text and HTML. Nothing here computes a figure."""
