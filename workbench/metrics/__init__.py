"""Pure functions on traces: divergence, range and harm. They need no weights and no engine."""
