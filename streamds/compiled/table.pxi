# The binding of table.h.

cdef extern from "table.h" namespace "streamds" nogil:
    const uint64_t MIXER

    cdef struct Key:
        pass

    cdef struct Entry:
        const int32_t* values
        uint32_t count, flag

    Key key_of(const uint8_t* data, size_t size, size_t readable)

    cdef cppclass WordTable:
        void place_in(uint8_t* memory, size_t size)
        size_t size()
        bint is_half_full()
        bint is_full()
        void add_all(const WordTable& other)
        void fetch(Key key)
        Entry find(Key key, const uint8_t* data, size_t size)
        void insert(Key key, const uint8_t* data, size_t size, Entry entry)


@cython.final
cdef class Table:
    """Maps byte strings to lists of int32, each with a flag below 4. It takes no more than ``size`` bytes.

    It begins with the entries of an ``earlier`` table.
    """

    cdef readonly size_t size
    cdef uint8_t[::1] memory
    cdef WordTable table

    def __cinit__(self, size, Table earlier=None):
        if not 1 << 10 <= size <= 1 << 29:
            raise ValueError(f"A table has from 1 KiB to 512 MiB, not {size} bytes.")
        # The system provides these pages only as they are touched, and NumPy asks it for large ones.
        self.memory, self.size = np.zeros(size, np.uint8), size
        self.table.place_in(&self.memory[0], size)
        if earlier is not None:
            with nogil:
                self.table.add_all(earlier.table)

    def __len__(self):
        return self.table.size()

    @property
    def is_half_full(self):
        return self.table.is_half_full()

    @property
    def is_full(self):
        return self.table.is_full()

    def add(
        self,
        const uint8_t[::1] keys not None,
        const int64_t[::1] key_offsets not None,
        const int32_t[::1] values not None,
        const int64_t[::1] value_offsets not None,
        const uint8_t[::1] flags not None,
    ):
        """Add those of the keys that are new and fit."""
        cdef size_t row, rows = count_rows(key_offsets)
        cdef Range bounds, value
        cdef Bytes key
        cdef Entry entry
        if count_rows(value_offsets) != rows or <size_t>flags.shape[0] != rows:
            raise ValueError("Each key needs one list of values and one flag.")
        for row in range(rows):
            read_range(&key_offsets[0], row, keys.shape[0], &bounds)
            read_range(&value_offsets[0], row, values.shape[0], &value)
            key = Bytes(&keys[bounds.start], bounds.stop - bounds.start)
            entry.values, entry.count, entry.flag = &values[value.start], value.stop - value.start, flags[row]
            if self.find(key, key.size).values == NULL:
                self.table.insert(key_of(key.data, key.size, key.size), key.data, key.size, entry)

    cdef inline Entry find(self, Bytes key, size_t readable) noexcept nogil:
        return self.table.find(key_of(key.data, key.size, readable), key.data, key.size)
