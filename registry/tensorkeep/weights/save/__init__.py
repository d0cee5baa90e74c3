"""From a live state to the bytes that are stored."""
