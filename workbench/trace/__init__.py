"""The stored format: write, read, validate, join shards. docs/trace-format.md describes it."""
