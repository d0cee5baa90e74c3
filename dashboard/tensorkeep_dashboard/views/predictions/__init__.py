"""The Predictions view: how logged samples change over training."""
