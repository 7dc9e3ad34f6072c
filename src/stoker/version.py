"""The version, apart from `stoker` itself so that the lower layers can import it."""

__version__ = "0.1.0"
