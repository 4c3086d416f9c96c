# WordPiece and Unigram: the ids of one piece of text, which is a list of code points and is never empty.

cdef extern from "merges.h" namespace "streamds" nogil:
    uint64_t pair_of(uint32_t high, uint32_t low)

    cdef cppclass NumberMap:
        NumberMap() except +
        void set(uint64_t key, uint64_t value) except +

    cdef cppclass Merger:
        vector[int32_t] ids
        void merge(const NumberMap& merges) except +


cdef enum:
    FAR = 1 << 20  # The lead of a path that has no rival.


cdef struct Path:  # The best way found so far to spell a piece up to some place.
    double score
    size_t start  # Of its last token.
    int32_t id
    double lead  # Over the next best way.


cdef struct Prefix:  # Characters of a piece that some token begins with.
    size_t start
    int32_t node


cdef struct Scratch:  # One call's working memory, so that a word needs no allocation and threads share none.
    vector[uint32_t] codes, form, piece, token
    vector[uint8_t] cuts
    vector[Path] paths
    vector[Prefix] prefixes
    Merger merger


cdef class Model:
    cdef Trie trie
    cdef int32_t unknown  # NONE if the reference must deal with what no token spells.

    cdef bint encode(self, Scratch& scratch, vector[int32_t]& ids) except -1 nogil:
        """Append the ids of ``scratch.piece``. False leaves it to the reference, and what was appended is void."""
        return False


@cython.final
cdef class WordPiece(Model):
    """Takes the longest token from the left, again and again. If that fails, the whole piece is unknown."""

    cdef int32_t continuation  # The node from which tokens after the first are found.
    cdef size_t longest

    def __cinit__(self, Trie trie not None, str prefix not None, int32_t unknown, size_t longest):
        cdef vector[uint32_t] codes
        append_codes(codes, prefix)
        self.trie, self.unknown, self.longest = trie, unknown, longest
        self.continuation = trie.follow(codes.data(), codes.size())

    cdef bint encode(self, Scratch& scratch, vector[int32_t]& ids) except -1 nogil:
        cdef size_t at = 0, length, size = scratch.piece.size(), before = ids.size()
        cdef int32_t id = NONE, node = ROOT
        while at < size <= self.longest and node != NONE:
            length = self.trie.longest(node, scratch.piece.data() + at, size - at, &id)
            if length == 0:
                break
            ids.push_back(id)
            at, node = at + length, self.continuation
        if at == size:
            return True
        ids.resize(before)
        ids.push_back(self.unknown)
        return self.unknown >= 0


@cython.final
cdef class Unigram(Model):
    """Takes the tokens whose scores have the highest sum. It adds in the reference's order, to have the same ties.

    SentencePiece adds up a whole text's scores as float32, so far into a text its rounding decides a close call. A
    piece whose ids are sure only while that sum is nearer to 0 than ``longest`` is followed by a negative number: the
    sum down to which they are.
    """

    cdef vector[double] scores
    cdef double unknown_score, longest

    def __cinit__(self, Trie trie not None, list scores not None, int32_t unknown, double longest=0):
        self.trie, self.unknown, self.longest = trie, unknown, longest
        for score in scores:
            self.scores.push_back(score)
        if self.scores.size() < trie.size:
            raise ValueError("Each token needs a score.")
        self.unknown_score = min(scores) - 10.0

    cdef bint encode(self, Scratch& scratch, vector[int32_t]& ids) except -1 nogil:
        cdef const uint32_t* codes = scratch.piece.data()
        cdef size_t start, stop, index, kept, count = 0, size = scratch.piece.size()
        cdef int32_t node, id
        cdef bint is_spelled
        cdef Path best
        scratch.paths.resize(size + 1)
        scratch.prefixes.resize(size)
        cdef Path* paths = scratch.paths.data()
        cdef Prefix* prefixes = scratch.prefixes.data()  # All that may yet become tokens, the earliest first.
        paths[0] = Path(0.0, 0, NONE, FAR)
        for stop in range(1, size + 1):
            prefixes[count] = Prefix(stop - 1, ROOT)
            best, kept, is_spelled = Path(0.0, 0, NONE, FAR), 0, False
            for index in range(count + 1):
                start, node = prefixes[index].start, self.trie.child(prefixes[index].node, codes[stop - 1])
                if node == NONE:
                    continue
                if stop < size and self.trie.expects(node, codes[stop]):
                    prefixes[kept] = Prefix(start, node)
                    kept += 1
                id = self.trie.nodes[node].id
                if id != NONE:
                    offer(&best, Path(paths[start].score + self.scores[id], start, id, FAR))
                    is_spelled = start == stop - 1
            if not is_spelled:
                if self.unknown < 0:
                    return False
                offer(&best, Path(paths[stop - 1].score + self.unknown_score, stop - 1, self.unknown, FAR))
            paths[stop], count = best, kept

        cdef size_t before = ids.size()
        cdef double sure = self.longest
        stop = size
        while stop:
            sure = min(sure, paths[stop].lead * (1 << 23) / stop)  # Each character may add a rounding to both ways.
            start, id = paths[stop].start, paths[stop].id
            if id == self.unknown:  # Unknown tokens side by side become one, which the reference looks up again.
                while start and paths[start].id == self.unknown:
                    if self.longest:  # The sum of the scores could no longer be told from the ids.
                        return False
                    start = paths[start].start
                id = self.trie.id_of(codes + start, stop - start)
            ids.push_back(self.unknown if id == NONE else id)
            stop = start
        reverse(ids.begin() + before, ids.end())
        if sure < self.longest:
            ids.push_back(-1 - <int32_t>sure)
        return True


cdef inline void offer(Path* best, Path path) noexcept nogil:
    """Of equal sums the first stays, which is the one with the longest last token."""
    if best.id == NONE or path.score > best.score:
        path.lead = FAR if best.id == NONE else path.score - best.score
        best[0] = path
    else:
        best.lead = min(best.lead, best.score - path.score)
