"""Takes a write from its request to its end. Start reading at `engine.py`."""
