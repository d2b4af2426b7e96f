"""What a program calls: `Aggregator`, `open_run`, `compare`, and what they return."""
