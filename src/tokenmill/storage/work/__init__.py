"""A run's unfinished work: its plan, its parts and its heartbeats."""
