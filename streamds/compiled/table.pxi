# A hash table from byte strings to lists of numbers.

cdef uint64_t MIXER = 0x9E3779B97F4A7C15

cdef enum:
    PLACE_BITS = 24  # A slot holds an entry's place in these bits, and part of its hash in the rest.
    PLACE_MASK = (1 << PLACE_BITS) - 1
    BYTES_PER_SLOT = 64
    MOST_PROBES = 64  # Keys that were made to collide are then left out, and cannot slow the others down.


cdef struct Entry:  # In memory it is followed by its key, padded to 4 bytes, and then by its values.
    uint32_t key_size
    uint32_t count
    uint32_t flag


cdef inline const uint8_t* key_of(const Entry* entry) noexcept nogil:
    return <const uint8_t*>(entry + 1)


cdef inline const int32_t* values_of(const Entry* entry) noexcept nogil:
    return <const int32_t*>(entry + 1) + (entry.key_size + 3) // 4


cdef inline uint64_t hash_of(Bytes key) noexcept nogil:
    cdef uint64_t mixed = key.size * MIXER, chunk = 0
    cdef uint32_t first, last
    while key.size > 8:
        memcpy(&chunk, key.data, 8)
        mixed = (mixed ^ chunk) * MIXER
        mixed ^= mixed >> 32
        key = Bytes(key.data + 8, key.size - 8)
    if key.size >= 4:  # The two loads overlap, so that neither reads past the end.
        memcpy(&first, key.data, 4)
        memcpy(&last, key.data + key.size - 4, 4)
        chunk = <uint64_t>first << 32 | last
    elif key.size:
        chunk = key.data[0] << 16 | key.data[key.size // 2] << 8 | key.data[key.size - 1]
    mixed = (mixed ^ chunk) * MIXER
    return (mixed ^ mixed >> 32) * MIXER


@cython.final
cdef class Table:
    """Maps byte strings to lists of int32, each with a flag. It has room for ``size`` bytes, and then takes no more.

    It has no lock. An entry is written in a place of its own, is published by one atomic write to its slot, and never
    changes afterwards. So another thread, or the child of a fork, sees either all of an entry or nothing of it.
    """

    cdef object memory
    cdef atomic[uint32_t]* slots  # Each is 0 while it is empty.
    cdef uint32_t* entries
    cdef size_t mask, capacity
    cdef atomic[size_t] used, count

    def __cinit__(self, size):
        if not 1024 <= size <= 4 << PLACE_BITS:
            raise ValueError(f"A table has from 1024 to {4 << PLACE_BITS} bytes, not {size}.")
        self.mask, self.capacity = (1 << (size // BYTES_PER_SLOT).bit_length() - 1) - 1, size // 4
        # The system provides these pages only as they are touched, and NumPy asks it for large ones.
        self.memory = np.zeros(self.mask + 1 + self.capacity, np.uint32)
        cdef uint32_t[::1] memory = self.memory
        self.slots, self.entries = <atomic[uint32_t]*>&memory[0], &memory[self.mask + 1]
        self.used.store(1)  # Place 0 would look like an empty slot.
        self.count.store(0)

    def __len__(self):
        return self.count.load()

    @property
    def is_full(self):
        return self.lacks_room()

    def add(
        self,
        const uint8_t[::1] keys not None,
        const int64_t[::1] key_offsets not None,
        const int32_t[::1] values not None,
        const int64_t[::1] value_offsets not None,
        const uint8_t[::1] flags not None,
    ):
        """Add those of the keys that are new and fit."""
        cdef size_t row, count, rows = count_rows(key_offsets)
        cdef Range key, value
        if count_rows(value_offsets) != rows or <size_t>flags.shape[0] != rows:
            raise ValueError("Each key needs one list of values and one flag.")
        for row in range(rows):
            read_range(&key_offsets[0], row, keys.shape[0], &key)
            read_range(&value_offsets[0], row, values.shape[0], &value)
            count = value.stop - value.start
            self.insert(Bytes(&keys[key.start], key.stop - key.start), &values[value.start], count, flags[row])

    cdef inline bint lacks_room(self) noexcept nogil:
        return self.count.load() > self.mask // 2 or self.used.load() > self.capacity

    cdef inline const Entry* entry_if_same(self, uint32_t slot, uint32_t tag, Bytes key) noexcept nogil:
        cdef const Entry* entry = <const Entry*>(self.entries + (slot & PLACE_MASK))
        if slot >> PLACE_BITS == tag and entry.key_size == key.size and memcmp(key_of(entry), key.data, key.size) == 0:
            return entry
        return NULL

    cdef inline atomic[uint32_t]* slot_for(self, uint64_t mixed, int probe) noexcept nogil:
        return self.slots + ((mixed >> 32) + probe & self.mask)

    cdef inline void prefetch_entry(self, uint64_t mixed) noexcept nogil:
        prefetch(self.entries + (self.slot_for(mixed, 0).load(memory_order.memory_order_relaxed) & PLACE_MASK))

    cdef inline const Entry* find(self, Bytes key, uint64_t mixed) noexcept nogil:
        """``mixed`` is the key's hash."""
        cdef int probe
        cdef uint32_t slot
        cdef const Entry* entry
        for probe in range(MOST_PROBES):
            slot = self.slot_for(mixed, probe).load(memory_order.memory_order_acquire)
            if slot == 0:
                break
            entry = self.entry_if_same(slot, mixed >> 56, key)
            if entry != NULL:
                return entry
        return NULL

    cdef void insert(self, Bytes key, const int32_t* values, size_t count, uint32_t flag) noexcept nogil:
        cdef size_t size = sizeof(Entry) // 4 + (key.size + 3) // 4 + count
        if self.lacks_room() or size > self.capacity // 16:  # One huge word must not push out all the others.
            return
        cdef size_t place = self.used.fetch_add(size)
        if place + size > self.capacity:
            return
        cdef Entry* entry = <Entry*>(self.entries + place)
        entry[0] = Entry(key.size, count, flag)
        if key.size:
            memcpy(<void*>key_of(entry), key.data, key.size)
        if count:
            memcpy(<void*>values_of(entry), values, 4 * count)

        cdef int probe
        cdef uint64_t mixed = hash_of(key)
        cdef uint32_t slot, published = mixed >> 56 << PLACE_BITS | place
        for probe in range(MOST_PROBES):
            slot = 0  # If the exchange fails, this receives what the slot holds.
            if self.slot_for(mixed, probe).compare_exchange_strong(slot, published):
                self.count.fetch_add(1)
                return
            if self.entry_if_same(slot, mixed >> 56, key) != NULL:
                return
