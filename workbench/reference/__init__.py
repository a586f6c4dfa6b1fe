"""The model that a side is judged against: its code, weights, adapters and input rounding."""
