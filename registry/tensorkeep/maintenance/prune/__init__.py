"""Applying retention policies to the catalog."""
