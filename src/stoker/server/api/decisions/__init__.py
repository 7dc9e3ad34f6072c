"""Decisions: questions with fixed options about one input, answered by probabilities."""

from stoker.server.api.decisions import openai, system_one

ROUTES = [*openai.ROUTES, *system_one.ROUTES]
