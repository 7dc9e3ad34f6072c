"""The routes. Each file translates one dialect to an `Order`, and a `Run` back to that dialect."""
