"""Verifies while serving: `checker` plans the rounds, and `examine` reads one namespace."""
