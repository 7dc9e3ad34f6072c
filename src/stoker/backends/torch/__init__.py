"""Plain PyTorch: the reference for every kernel."""
