# The binding of encoding.h, and of the headers that it includes.

cdef extern from "encoding.h" namespace "streamds" nogil:
    cpdef enum:
        CHARACTERS, PAGE, CLASS, GUARDED, COMPOSES, LSTRIP, RSTRIP, SKIPPED, NO_PREFIX, EVERY, BARE, FIRST_BARE

    cdef cppclass AddedTokens:
        void add(const string& content, int32_t id, uint8_t flags) except +

    cdef cppclass Vocabulary:
        const NumberMap* merges
        bint by_character, takes_whole
        int prefix
        AddedTokens* added
        void add(const uint8_t* token, size_t size, int32_t id) except +
        void fall_back(uint8_t byte, int32_t id) except +

    cdef struct Cutter:
        const uint8_t* characters
        const uint16_t* tables
        size_t patterns

    cdef cppclass Encoding:
        const Vocabulary* vocabulary
        WordTable* table
        Cutter cutter
        bint locates
        int32_t* ids
        size_t count
        vector[int64_t] offsets, starts, ends
        vector[uint8_t] flags
        vector[uint32_t] unlearned
        void reserve(size_t more) except +
        void add(const uint8_t* data, size_t size) except +
        void flush() except +


@cython.final
cdef class Encoder:
    """A BPE tokenizer. Its tokens come as the bytes of text that they stand for. See vocabulary.h for the rest."""

    cdef Vocabulary vocabulary
    cdef Merges merges

    def __cinit__(
        self,
        const uint8_t[::1] tokens not None,
        const int64_t[::1] offsets not None,
        const int32_t[::1] ids not None,
        Merges merges not None,
        list byte_ids not None,
        bint by_character=False,
        bint takes_whole=False,
        int prefix=NO_PREFIX,
    ):
        cdef size_t row
        cdef Range bounds
        if count_rows(offsets) != <size_t>ids.shape[0] or len(byte_ids) != 256:
            raise ValueError("Each token needs an id, and each byte an id or -1.")
        for row in range(count_rows(offsets)):
            read_range(&offsets[0], row, tokens.shape[0], &bounds)
            self.vocabulary.add(&tokens[bounds.start], bounds.stop - bounds.start, ids[row])
        for row in range(256):
            self.vocabulary.fall_back(row, byte_ids[row])
        self.merges, self.vocabulary.merges, self.vocabulary.prefix = merges, &merges.pairs, prefix
        self.vocabulary.by_character, self.vocabulary.takes_whole = by_character, takes_whole

    def add_token(self, bytes content not None, int32_t id, uint8_t flags, bint normalized):
        """Add a token that is found before text is cut. That must be done before any text is encoded."""
        self.vocabulary.added[normalized].add(content, id, flags)

    def encode(
        self, const uint8_t[::1] data not None, const int64_t[::1] offsets not None, Table pieces not None, learn, locates
    ):
        """The ids, their offsets, each text's flags and, if it ``locates``, each token's start and end.

        ``learn`` takes pages of characters, and returns a table of characters that has them and the automata for it.
        """
        cdef size_t row, rows = count_rows(offsets)
        cdef const uint8_t[::1] characters
        cdef const uint16_t[::1] tables
        cdef Range bounds
        cdef Encoding work
        work.vocabulary, work.table, work.locates = &self.vocabulary, &pieces.table, locates
        work.reserve(data.shape[0] // 3)
        while work.flags.size() < rows:
            characters, tables = learn(to_array(work.unlearned.data(), work.unlearned.size(), np.uint32))
            if characters is None or tables is None or characters.shape[0] != CHARACTERS:
                raise ValueError("The table of characters needs an entry for each.")
            work.cutter.characters, work.cutter.tables = &characters[0], &tables[0]
            work.cutter.patterns = tables.shape[0] >> 17
            work.unlearned.clear()
            with nogil:
                for row in range(work.flags.size(), rows):
                    read_range(&offsets[0], row, data.shape[0], &bounds)
                    work.add(&data[bounds.start], bounds.stop - bounds.start)
                work.flush()
        cdef view.array ids = <int32_t[:work.count + 1]>work.ids  # Such an array cannot be empty.
        ids.callback_free_data = free
        work.ids = NULL
        return (
            np.asarray(ids)[:work.count],
            to_array(work.offsets.data(), work.offsets.size(), np.int64),
            to_array(work.flags.data(), work.flags.size(), np.uint8),
            to_array(work.starts.data(), work.starts.size(), np.int64),
            to_array(work.ends.data(), work.ends.size(), np.int64),
        )
