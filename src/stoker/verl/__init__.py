"""stoker as a rollout engine of verl. Only verl imports this."""
