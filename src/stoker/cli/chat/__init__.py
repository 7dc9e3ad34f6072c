"""`stoker chat` and `stoker complete`: a model's replies in the terminal."""
