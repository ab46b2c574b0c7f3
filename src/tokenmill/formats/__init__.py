"""Input formats: which files a source has, and the rows in them."""
