"""What a stream's stages report, as a user sees it."""

import streamds as sds


def run_counting(stream):
    """The rows of one epoch, and the loader's stats after it."""
    loader = sds.Loader(stream.batch(1000, collate=list))
    return [row for batch in loader for row in batch], loader.stats
