"""LoRA adapters: read from PEFT's files, checked against the model, and written into slots."""
