"""The read-only page under `/_proxy/`."""
