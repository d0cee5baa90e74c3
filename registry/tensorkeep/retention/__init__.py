"""Pure functions from checkpoints, a policy and the time to a plan with reasons."""
