"""`LLM` and `AsyncLLM`: text in, text out."""
