"""Reads confirmed entries back again: `survey` gathers, `judgement` decides, and `remedy` mends."""
