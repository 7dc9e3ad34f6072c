"""Finds out what works on a device before the model runs there, and says what to do if not."""
