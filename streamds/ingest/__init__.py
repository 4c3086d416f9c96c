"""Conversion: files and objects in, shards out. ``routing.py`` is the way in; ``readers/`` has a file a format."""
