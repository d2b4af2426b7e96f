"""Tell a change between two runs from their noise."""
