"""What to run: a configuration, its text form, and prompts. Standard library only."""
