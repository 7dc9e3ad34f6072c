"""`stoker bench`: a load generator, and a benchmark of one model built on it."""
