"""The proxy over HTTP: it takes writes, passes the rest through, and has routes of its own."""
