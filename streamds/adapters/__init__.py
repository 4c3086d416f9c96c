"""A recipe in the form that another framework's loader takes: ``to_torch`` and ``to_tf``."""
