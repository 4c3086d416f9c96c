"""Running a plan: in the caller's thread, in a background thread, or in worker processes."""
