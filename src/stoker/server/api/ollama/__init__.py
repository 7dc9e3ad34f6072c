"""Ollama's API."""

from stoker.server.api.ollama import embedding, generation, models

ROUTES = [*generation.ROUTES, *embedding.ROUTES, *models.ROUTES]
