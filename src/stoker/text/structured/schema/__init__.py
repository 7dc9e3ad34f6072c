"""From a JSON schema to a normal form, and from that to rules of llguidance's Lark.

llguidance's own reader of schemas holds numbers as doubles, takes quadratic time over optional
properties, and refuses much that pydantic and zod write. It is left with only `multipleOf`.
"""
