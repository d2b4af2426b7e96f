"""The ways in from other programs: HTTP clients, the proxy, MLPerf endpoints and Prometheus."""
