"""Takes each entry to its end. Start reading at `courier.py`."""
