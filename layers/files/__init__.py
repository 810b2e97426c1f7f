"""Writing the files of a run, and telling them from the user's own."""
