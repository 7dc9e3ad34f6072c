"""Chat templates: the messages that they take, and rendering them safely with Jinja."""
