"""What a `Run` does: starting, buffering metrics, saving in the background and restoring."""
