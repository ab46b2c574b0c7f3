"""What the launcher works out before there is a graph."""
