"""The page under `/_proxy/`: to look at on the proxy's port, and to act in on the console's."""
