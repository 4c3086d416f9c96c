"""One file a verb. A stage says what it does to rows; ``runtime`` decides where and when it runs."""
