"""Evaluation jobs: score checkpoints and record the results on them."""
