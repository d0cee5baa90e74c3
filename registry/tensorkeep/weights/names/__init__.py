"""The names of weights, and the prefixes that wrappers add to them."""
