"""Saving and loading the tensors of a state, and matching their names to a model's."""
