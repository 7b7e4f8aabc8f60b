"""The page under `/_proxy/`: to look at on the proxy's port, and to act in on the console's.

`routes.py` and `console.py` answer the two ports, for whoever `auth.py` admits. `views.py`, `ticks.py`,
`actions.py` and `recovery.py` call what the commands call, and `rendering.py` makes HTML of the result.
"""
