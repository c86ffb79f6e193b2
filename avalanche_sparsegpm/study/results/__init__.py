"""A study's stored output: one result per run, the metrics computed from it, and the table rows."""
