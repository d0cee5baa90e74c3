"""The HTTP server: routes over a local backend."""
