"""What a run leaves behind, and what it means: errors, dumps, the run log and diagnosis."""
