"""Search for an input on which a side fails, and shrink it."""
