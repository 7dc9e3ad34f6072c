"""One folder for each way to run a graph."""
