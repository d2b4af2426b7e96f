"""A report or a comparison as one HTML file."""
