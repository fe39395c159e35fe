"""The private names of each dependency, in one file for it. A test uses each, and fails when one moves."""
