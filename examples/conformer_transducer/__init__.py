"""A Conformer transducer that trains on any Lhotse cuts manifest."""
