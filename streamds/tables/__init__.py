"""Verbs that read all rows at once: ``column``, ``sort``, ``deduplicate``, ``save``, ``in_memory`` and ``to_arrow``.

They are given a recipe. ``scan.py`` reads one column of it for ``column.py`` and ``ranking.py``, and ``frames.py``
reads whole rows.
"""
