"""The commands, one module per group. They parse and print; the logic is the API's."""
