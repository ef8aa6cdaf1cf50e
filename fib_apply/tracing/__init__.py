"""From an application's calls to a dataset's workloads."""
