"""From a recipe to flows, which say which rows each lane reads and in what order."""
