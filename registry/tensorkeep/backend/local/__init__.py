"""The backend that reaches the catalog and the store itself, a module for each topic."""
