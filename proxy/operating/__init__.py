"""What an operator does to an outbox. The commands, the page and the Python API only render the results."""
