"""Give each site a state, by running a sound model on the inputs that it had."""
