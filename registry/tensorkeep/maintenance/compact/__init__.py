"""Storing older checkpoints as differences from later ones."""
