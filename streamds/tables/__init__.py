"""Whole columns and tables: sorting, deduplicating, and handing rows to other libraries."""
