"""The cold path: sockets, and what travels on them."""
