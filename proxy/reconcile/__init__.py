"""Holds a project's ledger against DuckBrain's records, and fills the gaps.

A project works in *ticks*. It logs each tick's events in its *ledger*, and writes one record about the tick
to DuckBrain, its *narration*. A tick that ran and has no narration is a *gap*, and the record that the proxy
writes in its place is a *backfill*.

`run.py` takes a project through five steps:

1. `evidence.py` reads the ledger (`ledger.py`), the outbox and DuckBrain.
2. `census.py` gives each tick a status. It ties records to ticks by their keys (`keys.py`) or their times
   (`timeline.py`), and asks `families.py` whether the project narrates under keys that we were not told of.
3. `plan.py` decides which gaps get a backfill, and with what text.
4. `backfill.py` writes them. Nothing else here writes to DuckBrain.
5. `report.py` makes the JSON report, from which the commands make their text.

`watch.py` repeats this inside `serve`, and `init.py` works out a project's settings from the same evidence.
"""
