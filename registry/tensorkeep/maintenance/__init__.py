"""Prune, gc, compact, verify, rebuild and the schedule: the only code that deletes checkpoints."""
