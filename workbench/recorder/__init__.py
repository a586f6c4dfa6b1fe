"""Hooks that watch a model without changing it. Python 3.9 and torch alone: see `bundle`."""
