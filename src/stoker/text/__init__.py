"""Tokenizer, chat templates, incremental decoding, grammars, tool calls and reasoning."""
