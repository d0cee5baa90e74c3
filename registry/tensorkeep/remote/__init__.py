"""The HTTP server, and the client behind an http:// registry."""
