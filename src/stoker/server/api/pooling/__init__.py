"""The routes of models that embed, classify or score."""

from stoker.server.api.pooling import cohere, scores, vectors

ROUTES = [*vectors.ROUTES, *scores.ROUTES, *cohere.ROUTES]
