"""memguard beside the usual ways of sizing batches. ``docs/benchmarks-peers.md`` has the method."""
