"""The HTTP server: `http` is its plumbing, and `api` its dialects, all over one `llm.Model`."""
