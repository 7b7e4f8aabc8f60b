"""Checks a set-up, and changes nothing: DuckBrain, its files, the outbox and the ledger."""
