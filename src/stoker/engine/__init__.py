"""The scheduler, its KV pages and the step loop. Integers only."""
