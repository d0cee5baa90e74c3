"""Recovering a catalog from its store."""
