"""A model's chat formats: detecting them, and writing a request's prompt in them."""
