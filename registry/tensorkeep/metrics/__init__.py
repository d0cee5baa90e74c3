"""Running statistics, and logged points on their way into and out of the catalog."""
