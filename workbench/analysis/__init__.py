"""Pure functions on traces. They need neither weights nor an engine."""
