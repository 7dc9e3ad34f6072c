"""Finding, fetching and reading a model's files. `base.py` has what the loader asks of them."""
