"""The results of a run: statistics, tables and maps."""
