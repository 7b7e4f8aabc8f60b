"""The HTTP face of the proxy: it intercepts writes, passes the rest through, and has its own routes."""
