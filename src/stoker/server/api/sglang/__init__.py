"""SGLang's own /generate route."""
