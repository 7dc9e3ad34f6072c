"""Parsing tool calls and reasoning out of a reply, with one file for each family of models."""
