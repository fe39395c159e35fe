"""Running a batch as micro-batches that are chosen ahead."""
