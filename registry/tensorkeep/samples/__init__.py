"""HDF5 files: their tree, slices and statistics, and the samples that they hold."""
