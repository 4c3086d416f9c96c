"""Conversion: files and Python objects in, shards out.

``convert_source.py`` is the way in, and ``conversion.py`` holds one run's state and commits it.

- Files are listed by ``finding.py`` and grouped into units by ``readers/layouts.py``. ``manifest.py`` tells which are
  new, and ``convert_files.py`` hands the functions of ``file_tasks.py`` to a runner (``runners.py``).
- Objects are made batches or rows by ``objects.py``, and written in this process by ``row_writer.py``.

Either way, rows pass through ``column_changes.py`` and on to ``format.ShardWriter``.
"""
