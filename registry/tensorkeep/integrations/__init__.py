"""Training frameworks and torch.distributed.checkpoint, each in a module of its own."""
