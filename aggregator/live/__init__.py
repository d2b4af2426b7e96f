"""What runs inside a runner during its test: the recorder, the live lane and the snapshot."""
