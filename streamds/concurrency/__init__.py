"""Threads, processes and waits. Nothing here knows about data."""
