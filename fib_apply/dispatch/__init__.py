"""From evidence to a table of winners, and the hot path that consults it."""
