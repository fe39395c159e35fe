"""Running a dumped batch through a model again."""
