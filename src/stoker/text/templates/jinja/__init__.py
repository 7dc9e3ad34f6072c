"""The Jinja that chat templates are written in, run as untrusted code."""
