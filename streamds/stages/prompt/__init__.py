"""``prompt``: new fields from templates, with few-shot examples."""
