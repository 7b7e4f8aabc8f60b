"""What DuckBrain should hold, against what it holds: one judgement, one plan, and the ways to restore."""
