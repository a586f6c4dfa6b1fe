"""What takes more runs: cures, bisection, sweeps and emulations."""
