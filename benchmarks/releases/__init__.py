"""Real bugs, found by running old releases of transformers against the installed one."""
