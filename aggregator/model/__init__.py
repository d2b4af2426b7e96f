"""The types that every layer shares: a record, a reply, a row, the options and the codes."""
