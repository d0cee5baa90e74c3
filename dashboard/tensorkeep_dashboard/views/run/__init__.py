"""The Run view."""
