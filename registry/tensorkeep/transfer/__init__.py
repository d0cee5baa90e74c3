"""Moving checkpoints and samples between a registry and files."""
