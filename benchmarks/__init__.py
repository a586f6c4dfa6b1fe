"""Benchmarks and planted faults. The package never imports from here."""
