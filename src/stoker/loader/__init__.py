"""A whole start, from settings to loaded weights. `start.py` calls these steps in order.

check    holds each model's config against its files, with no weight read
plan     gives each model its kernels, as one `Component`: decoder, encoder or draft
memory   shares what the weights leave among the components' KV caches
load     reads each component's weights, through `ranks` where worker processes hold them
"""
