"""Figures and reports. They need neither a model nor an engine."""
