"""How things stand, in words. `status` and the page both say it, so it is light to import."""
