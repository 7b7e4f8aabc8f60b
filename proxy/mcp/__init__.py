"""`duckbrain-proxy mcp`: an MCP server on standard input and output that relays to the proxy."""
