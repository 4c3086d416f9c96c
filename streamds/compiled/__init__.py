"""The compiled extension, ``core``. An install made without a compiler lacks it, so import it where it is needed."""
