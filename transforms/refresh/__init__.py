"""What a refresh takes over from its parent version."""
