"""A reader for each input format.

To add a format, write a subclass of ``base.Reader`` in a file here, and give it a line in ``formats.FORMATS``.
``layouts.py`` decides which of a folder's files go to which reader.
"""
