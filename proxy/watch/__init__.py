"""While the proxy runs: takes each project's census, fills overdue gaps, and checks the keys of writes."""
