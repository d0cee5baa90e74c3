"""The backend that asks a server, and the format that both sides speak."""
