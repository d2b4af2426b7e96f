"""Turn what a server sent into a `Reply`."""
