"""What a selection changes, and the checks that it must pass before anything is written."""
