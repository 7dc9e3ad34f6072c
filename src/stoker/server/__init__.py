"""The HTTP server: one file for each dialect, over the one request path in `service`."""
