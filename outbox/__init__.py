"""The durable log of writes. It knows SQLite and the legal moves of an entry, and nothing of HTTP.

Nothing is imported here, so that a command that only reads does not pay for asyncio or cryptography.
"""
