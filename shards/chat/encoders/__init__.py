"""Chats into text, for models whose makers do that in code and not in a template."""
