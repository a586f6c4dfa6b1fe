"""Run a side, in a worker process or in this one, and hand back a trace."""
