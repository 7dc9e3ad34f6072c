"""From a conversation to a prompt: messages, chat templates and control tokens."""
