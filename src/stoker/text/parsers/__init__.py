"""Tool calls and reasoning: parsing them out of a reply, and holding a reply to their grammar.

`syntax.py` has the parts that a format of calls is made of, and each notation of arguments has a
file of its own. The formats themselves are rows of `text/chat/table.py`.
"""
