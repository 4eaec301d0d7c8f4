"""Sockets and shared memory, for both ends of a connection."""
