# A hash table from byte strings to lists of numbers.

cdef uint64_t MIXER = 0x9E3779B97F4A7C15

cdef enum:
    PLACE_BITS = 24  # A slot holds an entry's place in these bits, and part of its hash in the rest.
    PLACE_MASK = (1 << PLACE_BITS) - 1
    BYTES_PER_SLOT = 64
    HEAD_BYTES = 16
    MOST_PROBES = 64  # Keys that were made to collide are then left out, and cannot slow the others down.


cdef uint8_t[2 * HEAD_BYTES] HEAD_MASKS = [255] * HEAD_BYTES + [0] * HEAD_BYTES


cdef struct Key:
    Bytes bytes
    # Its first bytes, padded with zeros. Most words have no more, and so are hashed and compared with no branch.
    uint64_t[2] head
    uint64_t hash


cdef struct Entry:  # In memory it is followed by its values, and then by what its key has beyond the head.
    uint32_t[4] head
    uint32_t key_size
    uint32_t count
    uint32_t flag


cdef inline const int32_t* values_of(const Entry* entry) noexcept nogil:
    return <const int32_t*>(entry + 1)


cdef inline uint64_t mix(uint64_t mixed, uint64_t chunk) noexcept nogil:
    mixed = (mixed ^ chunk) * MIXER
    return mixed ^ (mixed >> 32)


cdef inline void make_key(Key* key, const uint8_t* data, size_t size, size_t readable) noexcept nogil:
    """The key of the first ``size`` of ``readable`` bytes."""
    cdef uint64_t[2] mask
    cdef uint64_t chunk
    cdef size_t at = HEAD_BYTES, head_size = min(size, <size_t>HEAD_BYTES)
    if readable >= HEAD_BYTES:
        memcpy(key.head, data, HEAD_BYTES)
    else:
        key.head[0] = key.head[1] = 0
        if size:
            memcpy(key.head, data, size)
    memcpy(mask, HEAD_MASKS + HEAD_BYTES - head_size, HEAD_BYTES)
    key.head[0] &= mask[0]
    key.head[1] &= mask[1]
    key.bytes, key.hash = Bytes(data, size), mix(mix(size * MIXER, key.head[0]), key.head[1])
    while at < size:  # The last chunk overlaps the one before, so that it does not reach past the end.
        memcpy(&chunk, data + min(at, size - 8), 8)
        key.hash, at = mix(key.hash, chunk), at + 8
    key.hash *= MIXER


cdef inline bint has_key(const Entry* entry, const Key* key) noexcept nogil:
    if entry.key_size != key.bytes.size or memcmp(entry.head, key.head, HEAD_BYTES) != 0:
        return False
    return key.bytes.size <= HEAD_BYTES or 0 == memcmp(
        values_of(entry) + entry.count, key.bytes.data + HEAD_BYTES, key.bytes.size - HEAD_BYTES
    )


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
        if not 1024 <= size <= (4 << PLACE_BITS):
            raise ValueError(f"A table has from 1024 to {4 << PLACE_BITS} bytes, not {size}.")
        self.mask, self.capacity = (1 << ((size // BYTES_PER_SLOT).bit_length() - 1)) - 1, size // 4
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
        cdef size_t row, rows = count_rows(key_offsets)
        cdef Range bounds, value
        cdef Key key
        if count_rows(value_offsets) != rows or <size_t>flags.shape[0] != rows:
            raise ValueError("Each key needs one list of values and one flag.")
        for row in range(rows):
            read_range(&key_offsets[0], row, keys.shape[0], &bounds)
            read_range(&value_offsets[0], row, values.shape[0], &value)
            make_key(&key, &keys[bounds.start], bounds.stop - bounds.start, keys.shape[0] - bounds.start)
            self.insert(&key, &values[value.start], value.stop - value.start, flags[row])

    cdef inline bint lacks_room(self) noexcept nogil:
        return self.count.load() > self.mask // 2 or self.used.load() > self.capacity

    cdef inline const Entry* entry_if_same(self, uint32_t slot, const Key* key) noexcept nogil:
        cdef const Entry* entry = <const Entry*>(self.entries + (slot & PLACE_MASK))
        return entry if (slot >> PLACE_BITS) == (key.hash >> 56) and has_key(entry, key) else NULL

    cdef inline atomic[uint32_t]* slot_for(self, uint64_t mixed, int probe) noexcept nogil:
        return self.slots + (((mixed >> 32) + probe) & self.mask)

    cdef inline void prefetch_entry(self, uint64_t mixed) noexcept nogil:
        prefetch(self.entries + (self.slot_for(mixed, 0).load(memory_order.memory_order_relaxed) & PLACE_MASK))

    cdef inline const Entry* find(self, const Key* key) noexcept nogil:
        cdef int probe
        cdef uint32_t slot
        cdef const Entry* entry
        for probe in range(MOST_PROBES):
            slot = self.slot_for(key.hash, probe).load(memory_order.memory_order_acquire)
            if slot == 0:
                break
            entry = self.entry_if_same(slot, key)
            if entry != NULL:
                return entry
        return NULL

    cdef void insert(self, const Key* key, const int32_t* values, size_t count, uint32_t flag) noexcept nogil:
        cdef size_t rest = key.bytes.size - min(key.bytes.size, <size_t>HEAD_BYTES)
        cdef size_t size = sizeof(Entry) // 4 + count + (rest + 3) // 4
        if self.lacks_room() or size > self.capacity // 16:  # One huge word must not push out all the others.
            return
        cdef size_t place = self.used.fetch_add(size)
        if place + size > self.capacity:
            return
        cdef Entry* entry = <Entry*>(self.entries + place)
        entry.key_size, entry.count, entry.flag = key.bytes.size, count, flag
        memcpy(entry.head, key.head, HEAD_BYTES)
        if rest:
            memcpy(<void*>(values_of(entry) + count), key.bytes.data + HEAD_BYTES, rest)
        if count:
            memcpy(<void*>values_of(entry), values, 4 * count)

        cdef int probe
        cdef uint32_t slot, published = ((key.hash >> 56) << PLACE_BITS) | place
        for probe in range(MOST_PROBES):
            slot = 0  # If the exchange fails, this receives what the slot holds.
            if self.slot_for(key.hash, probe).compare_exchange_strong(slot, published):
                self.count.fetch_add(1)
                return
            if self.entry_if_same(slot, key) != NULL:
                return
