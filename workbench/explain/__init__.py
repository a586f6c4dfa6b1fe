"""Why the culprit is wrong. It runs after the verdict, and may fail."""
