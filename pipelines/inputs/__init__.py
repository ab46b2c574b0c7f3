"""What a job starts from: its recipe, the readers of its sources, and the sources that have no file."""
