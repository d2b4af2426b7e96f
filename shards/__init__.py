"""Content in, counts out. It knows nothing of time. Programs import from `tokenlane`."""
