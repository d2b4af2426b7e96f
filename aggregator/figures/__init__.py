"""What each figure means: metrics, definitions, TPOT, statistics, the audit, and which requests are separate tests."""
