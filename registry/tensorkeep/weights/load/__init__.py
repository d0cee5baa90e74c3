"""From stored bytes to new values, or into live ones."""
