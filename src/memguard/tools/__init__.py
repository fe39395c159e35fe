"""What is done with a run's files afterwards: replay, export and the report."""
