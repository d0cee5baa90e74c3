"""Running statistics, and the points of logged metrics."""
