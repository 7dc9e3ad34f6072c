"""What sequences keep between steps: a manager for each kind of state, under a coordinator."""
