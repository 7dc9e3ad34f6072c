"""The layers that several families share, each a function from a config to nodes."""
