"""Finding held-out texts in other documents, by their words. docs/reference/format.md has the rule."""
