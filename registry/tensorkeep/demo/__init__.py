"""The training that `tensorkeep demo` runs, on data that scikit-learn ships."""
