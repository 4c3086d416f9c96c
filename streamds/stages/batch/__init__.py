"""``batch``: which rows share a batch, and how they are padded and stacked."""
