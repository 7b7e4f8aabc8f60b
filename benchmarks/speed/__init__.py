"""The proxy's speed, each case beside its baseline in one run. `make bench` runs it."""
