"""The vLLM engine. Only `internals` and `standins` know a version of vLLM."""
