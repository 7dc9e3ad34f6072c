"""The path at which vLLM's users import `LoRARequest`. The work is in `loader/lora`."""
