"""What happens to each document on its own, as plain functions of a batch. `registry.py` has their order."""
