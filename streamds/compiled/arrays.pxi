# Taking arrays from Python, and handing results back.

cdef struct Bytes:
    const uint8_t* data
    size_t size


cdef struct Range:
    size_t start
    size_t stop


cdef inline int read_range(const int64_t* offsets, size_t row, size_t limit, Range* found) except -1 nogil:
    """One row's range among ``limit`` items. Each offset is read once, so what is checked is what is used."""
    cdef int64_t start = offsets[row], stop = offsets[row + 1]
    if not 0 <= start <= stop <= <int64_t>limit:
        with gil:
            raise ValueError(f"Row {row} runs from {start} to {stop}, which is no range within {limit} items.")
    found[0] = Range(start, stop)
    return 0


cdef size_t count_rows(const int64_t[::1] offsets) except? 0:
    if offsets.shape[0] == 0:
        raise ValueError("Offsets have one entry more than there are rows, so they cannot be empty.")
    return offsets.shape[0] - 1


cdef int append_codes(vector[uint32_t]& codes, str text) except -1:
    cdef Py_UCS4 character
    for character in text:
        codes.push_back(character)
    return 0


cdef object to_array(const void* items, size_t count, object dtype):
    array = pooled(count, dtype)
    cdef uint8_t[::1] target = array.view(np.uint8)
    if count:
        with nogil:
            memcpy(&target[0], items, target.shape[0])
    return array


@cython.final
cdef class Strings:
    """Collects byte strings, to be handed to Python as bytes and offsets."""

    cdef vector[uint8_t] data
    cdef vector[int64_t] offsets

    def __cinit__(self):
        self.offsets.push_back(0)

    cdef int append(self, Bytes item) except -1 nogil:
        self.data.insert(self.data.end(), item.data, item.data + item.size)
        self.offsets.push_back(self.data.size())
        return 0

    cdef tuple arrays(self):
        data = to_array(self.data.data(), self.data.size(), np.uint8)
        return data, to_array(self.offsets.data(), self.offsets.size(), np.int64)
