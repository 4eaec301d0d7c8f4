"""The client of a server. It imports no pool, device or compiler code."""
