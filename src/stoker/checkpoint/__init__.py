"""Finding, fetching and reading the files of a model."""
