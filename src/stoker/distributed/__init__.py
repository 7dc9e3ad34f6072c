"""A runner made of several runners, in processes or in Ray actors."""
