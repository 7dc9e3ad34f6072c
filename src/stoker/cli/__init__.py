"""The `stoker` command. Nothing heavy is imported until the flags are known to be right."""
