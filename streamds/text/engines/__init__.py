"""Ways to compute a tokenizer's ids, and the checks that hold the fast ones to the reference."""
