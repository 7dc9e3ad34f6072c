"""vLLM's tokens-in, tokens-out dialect, for trainers and for routers that tokenise elsewhere."""
