"""What the figures mean: records, rows, options, and the formulas and tables that every layer above shares."""
