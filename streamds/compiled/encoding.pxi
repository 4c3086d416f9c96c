# The binding of encoding.h, and of the headers behind it.

cdef extern from "encoding.h" namespace "streamds" nogil:
    cpdef enum:
        CHARACTERS, PAGE, CLASS, GUARDED, COMPOSES, LSTRIP, RSTRIP, SKIPPED, NO_PREFIX, EVERY, BARE, FIRST_BARE

    cdef cppclass AddedTokens:
        void add(const string& content, int32_t id, uint8_t flags) except +

    cdef cppclass Vocabulary:
        Vocabulary() except +
        bint by_character, takes_whole
        int prefix
        AddedTokens* added
        void add(const string& token, int64_t id) except +
        void add_merges(const string& token, uint32_t rank) except +
        void find_bytes() except +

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
        vector[int64_t] offsets
        vector[int32_t] starts, ends
        vector[uint8_t] flags
        vector[uint32_t] unlearned
        void begin() except +
        void reserve(size_t more) except +
        void add(const uint8_t* data, size_t size) except +
        void flush() except +

cdef extern from "model_json.h" namespace "streamds" nogil:
    void read_model(const uint8_t* at, const uint8_t* end, Vocabulary& vocabulary) except +


cdef size_t _MOST_KEPT_BYTES = 8 << 20  # The memory of a call with more text than this is not kept.


@cython.final
cdef class _Workspace:
    cdef Encoding encoding


@cython.final
cdef class Encoder:
    """A BPE tokenizer. vocabulary.h explains the options.

    Args:
        model: Its JSON, or the id of each token's bytes.
        ranks: With the latter, the order of the merges that make each token, if it is not that of the ids.
    """

    cdef Vocabulary* vocabulary
    cdef list idle  # Workspaces that no call is using.

    def __cinit__(self, model, bint by_character=False, bint takes_whole=False, int prefix=NO_PREFIX, ranks=None):
        self.vocabulary, self.idle = new Vocabulary(), []
        self.vocabulary.by_character, self.vocabulary.takes_whole = by_character, takes_whole
        self.vocabulary.prefix = prefix
        cdef const uint8_t* json
        cdef size_t start
        if isinstance(model, bytes):
            json, start = model, model.index(b'"vocab":{') + len(b'"vocab":')
            read_model(json + start, json + len(model), self.vocabulary[0])
        else:
            for token, id in model.items():
                self.vocabulary.add(token, id)
            for token, rank in (model if ranks is None else ranks).items():
                self.vocabulary.add_merges(token, rank)
        self.vocabulary.find_bytes()

    def __dealloc__(self):
        del self.vocabulary

    def add_token(self, bytes content not None, int32_t id, uint8_t flags, bint normalized):
        """Add a token that is found before text is cut. That must be done before any text is encoded."""
        self.vocabulary.added[normalized].add(content, id, flags)

    def encode(
        self, const uint8_t[::1] data not None, const int64_t[::1] offsets not None, Table table not None, learn, locate
    ):
        """The ids, their offsets, each text's flags and, with ``locate``, each token's start and end.

        ``learn`` takes pages of characters, and returns a table of characters that has them and the automata for it.
        """
        cdef size_t row, rows = count_rows(offsets)
        cdef const uint8_t[::1] characters
        cdef const uint16_t[::1] tables
        cdef Range bounds
        cdef _Workspace workspace = self.idle.pop() if self.idle else _Workspace()
        cdef Encoding* work = &workspace.encoding
        work.vocabulary, work.table, work.locates = self.vocabulary, &table.table, locate
        work.begin()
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
        results = (
            to_array(work.ids, work.count, np.int32),
            to_array(work.offsets.data(), work.offsets.size(), np.int64),
            to_array(work.flags.data(), work.flags.size(), np.uint8),
            to_array(work.starts.data(), work.starts.size(), np.int32),
            to_array(work.ends.data(), work.ends.size(), np.int32),
        )
        if <size_t>data.shape[0] <= _MOST_KEPT_BYTES:
            self.idle.append(workspace)
        return results
