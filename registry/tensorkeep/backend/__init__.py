"""The one interface to a registry, its two implementations, and checked reads through it."""
