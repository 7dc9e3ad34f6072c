"""All that turns requests into tokens and tokens into replies.

From the bottom up: `templates/`, the tokenizer, `structured/`, `parsers/` and `chat/`.
"""
