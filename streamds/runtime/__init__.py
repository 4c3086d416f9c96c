"""Running a recipe: lanes, cursors, read-ahead and worker processes."""
