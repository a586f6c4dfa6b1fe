"""What any serving engine needs. It is no engine itself."""
