"""A file for each weight format. `registry` finds them, and `interface` says what each gives."""
