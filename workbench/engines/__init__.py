"""One module per engine, and the stepping that they share."""
