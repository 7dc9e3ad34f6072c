"""The OpenAI-compatible server, where vLLM has it."""
