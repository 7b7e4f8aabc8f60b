"""MCP, for the server's `/mcp` and for the bridge (`duckbrain-proxy mcp`) alike."""
