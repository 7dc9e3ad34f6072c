"""The ops, the passes over them, and the contracts that backends fulfil."""
