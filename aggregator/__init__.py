"""Requests and time: record a load test, count its tokens, and report on it. Programs import from `tokenlane`."""
