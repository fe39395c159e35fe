"""Running a batch as micro-batches: on request, or as the last resort for one that GPU and host cannot hold."""
