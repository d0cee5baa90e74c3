"""The Samples view: HDF5 files as samples, as a gallery and as a tree."""
