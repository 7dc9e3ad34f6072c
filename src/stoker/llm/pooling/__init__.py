"""Embeddings, classifications and scores: models that end in a vector, and draw no token."""
