"""The one diagnosis, and who hears it. `status` imports `report.py`, so that and its imports stay light."""
