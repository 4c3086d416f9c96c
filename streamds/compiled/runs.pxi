# Moving runs of values between arrays, which NumPy could do only with an index for each value.

def copy_runs(
    const uint8_t[::1] source,
    const int64_t[::1] starts,
    const int64_t[::1] lengths,
    uint8_t[::1] target,
    const int64_t[::1] places,
    int64_t width,
):
    """Copy each run of values of ``width`` bytes from its start in ``source`` to its place in ``target``."""
    if width < 1 or not starts.shape[0] == lengths.shape[0] == places.shape[0]:
        raise ValueError("Each run needs a start, a length and a place, and each value a width.")
    cdef int64_t run, start, length, place, held = source.shape[0] // width, room = target.shape[0] // width
    with nogil:
        for run in range(lengths.shape[0]):
            start, length, place = starts[run], lengths[run], places[run]
            if length == 0:
                continue
            if not (length > 0 and 0 <= start <= held - length and 0 <= place <= room - length):
                with gil:
                    raise ValueError(f"Run {run} does not lie within its arrays.")
            memmove(&target[place * width], &source[start * width], length * width)
