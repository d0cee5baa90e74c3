"""The commands, one module per group. They only parse arguments and print results."""
