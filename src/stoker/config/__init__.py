"""What a user can set. One table serves the command line, `LLM`'s keywords and the docs."""
