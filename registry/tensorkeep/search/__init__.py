"""The language of `where` and `sort`, as pure functions over what is known of runs."""
