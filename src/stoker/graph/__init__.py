"""The ops that models are made of, and the passes that rewrite a graph of them."""
