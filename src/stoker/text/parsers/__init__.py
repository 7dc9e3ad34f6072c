"""Tool calls and reasoning: parsing them out of a reply, and holding a reply to their grammar.

Each family of models has a file of its own.
"""
