"""Where a training loop is: its epoch and step, the other ranks, and saved states."""
