"""The MLflow mirror, its Model Registry and the artifact plugin."""
