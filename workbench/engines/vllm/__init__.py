"""The vLLM engine. What any serving engine needs is in `engines/common`."""
