"""Hooks that watch a model without changing it."""
