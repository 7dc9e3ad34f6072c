"""The backend for GPUs. All but the `Card` in `hardware.py` also runs on CPU tensors."""
