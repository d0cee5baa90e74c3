"""From several stored checkpoints to a draft of their mean."""
