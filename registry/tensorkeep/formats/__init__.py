"""Reading and writing the files of other tools. No code in a file is ever run."""
