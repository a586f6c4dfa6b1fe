"""What needs weights or another run."""
