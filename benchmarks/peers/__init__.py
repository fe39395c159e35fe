"""memguard beside the usual ways of sizing batches."""
