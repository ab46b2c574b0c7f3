"""The HTML page that `tokenmill report` writes."""
