# The binding of merges.h.

cdef extern from "merges.h" namespace "streamds" nogil:
    uint64_t pair_of(uint32_t high, uint32_t low)

    cdef cppclass NumberMap:
        void set(uint64_t key, uint64_t value) except +

    cdef cppclass Merger:
        vector[int32_t] ids
        void merge(const NumberMap& merges) except +


@cython.final
cdef class Merges:
    """Which two tokens make which, and how early.

    Args:
        merges: The pairs in order. With None, any two tokens that spell a third merge, and its id is their rank.
        prefix: What the second of a pair loses when it is merged.
    """

    cdef NumberMap pairs

    def __cinit__(self, dict ids not None, list merges, str prefix=None):
        cdef Py_ssize_t rank, at
        for rank in range(len(merges or ())):  # Of equal pairs the last wins, as in the reference.
            left, right = merges[rank]
            made = ids[left + (right.removeprefix(prefix) if prefix else right)]
            self.pairs.set(pair_of(ids[left], ids[right]), pair_of(rank, made))
        if merges is None:
            for token, made in ids.items():
                for at in range(1, len(token)):
                    if (left := ids.get(token[:at])) is not None and (right := ids.get(token[at:])) is not None:
                        self.pairs.set(pair_of(left, right), pair_of(made, made))
