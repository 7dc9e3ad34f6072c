"""From a checkpoint's tensors, random values or an update to the weights that a graph names."""
