"""HTTP itself: sockets, connections, bodies and replies. It knows no dialect."""
