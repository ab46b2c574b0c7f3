"""The index that selection runs on, and the rules of selection that need no Beam."""
