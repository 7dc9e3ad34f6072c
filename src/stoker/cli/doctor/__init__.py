"""`stoker doctor`: checks a start without making it, or reports on the machine."""
