"""Tensors: the state codec, staging, prefixes, and loading onto a device."""
