"""A write-ahead proxy for DuckBrain. `docs/how-it-works.md` explains it, and has a glossary."""
