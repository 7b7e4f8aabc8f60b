"""Holds a ledger's ticks against DuckBrain's records, and fills the gaps. See `docs/reconcile.md`."""
