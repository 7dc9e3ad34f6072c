"""HTTP itself: sockets, connections, guards, bodies and replies. It knows no dialect."""
