"""The steps of a plan, one in each file."""
