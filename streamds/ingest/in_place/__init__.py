"""Reading other tools' files where they lie, with the readers of conversion.

``listing.py`` is the way in. Parquet is read by ``parquet.py`` from the summaries of ``footers.py``, and JSON Lines and
tars by ``records.py``. All of them fetch through ``fetching.py``.
"""
