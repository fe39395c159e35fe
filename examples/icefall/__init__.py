"""A recipe in the manner of icefall."""
