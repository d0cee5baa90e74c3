"""Lightning, Transformers and torch.distributed.checkpoint, each in a module of its own."""
