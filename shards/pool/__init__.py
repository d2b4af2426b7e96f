"""Pinned worker processes, and the scheduler that feeds them. They know nothing of tokens or requests."""
