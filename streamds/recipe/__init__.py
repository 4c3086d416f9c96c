"""What a stream stands for: a tree of sources, stages and mixtures, and what is known of its rows."""
