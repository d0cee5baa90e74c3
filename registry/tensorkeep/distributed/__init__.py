"""One run on several ranks: how they agree, and how their shards are joined and split."""
