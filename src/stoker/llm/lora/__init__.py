"""LoRA adapters: read, checked, kept by name, and swapped into the slots of a runner."""
