"""A folder for each engine, and the stepping that they share."""
