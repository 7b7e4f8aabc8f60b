"""What the proxy relies on DuckBrain to do, held against the stand-in and against a real server."""
