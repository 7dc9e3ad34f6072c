"""Embeddings, classifications and scores: models that end in a vector, and sample no token."""
