"""How each family of models writes tool calls and reasoning, one file for each."""
