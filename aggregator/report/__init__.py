"""Reports are pure functions of rows."""
