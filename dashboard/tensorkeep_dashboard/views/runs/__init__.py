"""The Runs view: find runs, see what mattered in a sweep, and compare and tidy the ticked ones."""
