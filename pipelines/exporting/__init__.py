"""The steps of an export, and the one graph that runs them."""
