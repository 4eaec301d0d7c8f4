"""What pools and clients share: the request lifecycle, and the interfaces for trio, asyncio and threads."""
