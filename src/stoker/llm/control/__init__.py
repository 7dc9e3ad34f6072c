"""What a trainer does to a running engine: pause it, put it to sleep, change its weights."""
