"""Structural tags: text, JSON and patterns in any arrangement, in xgrammar's notation."""
