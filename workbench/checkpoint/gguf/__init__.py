"""A GGUF file as a checkpoint, under the names and the config of transformers."""
