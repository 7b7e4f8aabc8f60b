"""Tells a person: `monitor` diagnoses, `incidents` decides what is news, `notifier` sends it to `targets`."""
