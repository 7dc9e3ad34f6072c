"""Structured output: schemas and grammars, as masks over the vocabulary."""
