"""One module or package for each view."""
