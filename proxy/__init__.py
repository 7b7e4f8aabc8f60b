"""A write-ahead proxy for DuckBrain."""
