"""A small transducer and made-up cuts, for ``memguard demo``."""
