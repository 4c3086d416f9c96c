"""The methods of ``Stream``, grouped by topic."""
