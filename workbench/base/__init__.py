"""Errors, safe file writes and text hygiene. Standard library only."""
