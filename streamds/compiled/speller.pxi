# The ids of a word that is not in the table: its normal form, its pieces, and the model.

cpdef enum:
    # A table of characters holds each one's normal form, as code points. Above the code point, one of these two says
    # how the pre-tokenizer cuts there.
    DROPPED = 1 << 24
    ISOLATED = 2 << 24

    # The flag of a character in that table.
    ALONE = 0  # Its normal form does not depend on its neighbours.
    MARK = 1  # That holds only if the table has all from its base character up to it, flagged ALONE.
    IN_CONTEXT = 2  # Only the reference can tell.

cdef enum:
    SPACE = 32
    CODE_MASK = (1 << 24) - 1
    LONGEST_CLUSTER = 32  # Bytes. Each start of a cluster is learned apart, so a long one would cost its square.


cdef inline size_t decode(Bytes text, uint32_t* code) noexcept nogil:
    """The size of the first character of a text that is not empty, or 0 if it is cut short. Sets its ``code``."""
    cdef uint8_t first = text.data[0]
    cdef size_t at, size = 1 if first < 0x80 else 2 if first < 0xE0 else 3 if first < 0xF0 else 4
    if size > text.size:
        return 0
    code[0] = first if size == 1 else first & (0x7F >> size)
    for at in range(1, size):
        code[0] = (code[0] << 6) | (text.data[at] & 0x3F)
    return size


@cython.final
cdef class Speller:
    """Runs a tokenizer's steps on a word. It gives up on any word where it cannot be sure, and on these:

    Args:
        raw_stops, normalized_stops: Strings that a word must not hold, as it is and once normalized.
        metaspace: The character that begins each piece, if the pre-tokenizer ends in Metaspace.
        spaces_count: Whether spaces that are side by side, or end a word, need the real normalizer.
    """

    cdef Model model
    cdef Trie raw_stops, normalized_stops
    cdef uint32_t metaspace  # Or 0.
    cdef bint spaces_count

    def __cinit__(
        self,
        Model model not None,
        Trie raw_stops not None,
        Trie normalized_stops not None,
        str metaspace not None,
        bint spaces_count,
    ):
        self.model, self.raw_stops, self.normalized_stops = model, raw_stops, normalized_stops
        self.metaspace, self.spaces_count = ord(metaspace) if metaspace else 0, spaces_count

    cdef bint spell(
        self, Bytes word, size_t readable, Table characters, Strings unlearned, Scratch& scratch, vector[int32_t]& ids
    ) except -1 nogil:
        """Append a word's ids. False leaves it to Python, and what was appended is void.

        From the word's start on, ``readable`` bytes may be read.
        """
        if not normalize(word, readable, characters, unlearned, scratch):
            return False
        if self.raw_stops.occurs_in(scratch.codes) or self.normalized_stops.occurs_in(scratch.form):
            return False
        cdef size_t at, size = scratch.form.size()
        cdef uint32_t code, cut
        scratch.piece.clear()
        for at in range(size):
            code, cut = scratch.form[at], scratch.cuts[at] << 24
            if code == SPACE and self.spaces_count and (at + 1 == size or scratch.form[at + 1] == SPACE):
                return False
            if code == SPACE and self.metaspace:
                code = self.metaspace
            if (cut or (self.metaspace and code == self.metaspace)) and not self.end_piece(scratch, ids):
                return False
            if cut != DROPPED:
                if self.metaspace and code != self.metaspace and scratch.piece.empty():
                    scratch.piece.push_back(self.metaspace)
                scratch.piece.push_back(code)
            if cut == ISOLATED and not self.end_piece(scratch, ids):
                return False
        return self.end_piece(scratch, ids)

    cdef inline bint end_piece(self, Scratch& scratch, vector[int32_t]& ids) except -1 nogil:
        cdef bint is_done = scratch.piece.empty() or self.model.encode(scratch, ids)
        scratch.piece.clear()
        return is_done


cdef bint normalize(Bytes word, size_t readable, Table characters, Strings unlearned, Scratch& scratch) except -1 nogil:
    """Fill ``scratch.codes`` with a word, and ``form`` and ``cuts`` with its normal form, if the table tells it."""
    cdef size_t at = 0, base = 0, size, index
    cdef uint32_t code
    cdef bint is_known = True
    cdef Bytes key
    cdef Entry character, cluster
    scratch.codes.clear()
    scratch.form.clear()
    scratch.cuts.clear()
    while at < word.size:
        size = decode(Bytes(word.data + at, word.size - at), &code)
        if size == 0:
            return False
        scratch.codes.push_back(code)
        key = Bytes(word.data + at, size)
        cluster = character = characters.find(key, readable - at)
        if character.flag == MARK:
            if at + size - base > LONGEST_CLUSTER:
                return False
            key = Bytes(word.data + base, at + size - base)
            cluster = characters.find(key, readable - base)
        else:
            base = at
        at += size
        if cluster.values == NULL:  # The rest is read too, so that Python learns all that the word lacks at once.
            unlearned.append(key)
            is_known = False
        elif cluster.flag != ALONE:
            return False
        else:
            for index in range(character.count):
                scratch.form.push_back(character.values[index] & CODE_MASK)
                scratch.cuts.push_back(character.values[index] >> 24)
    return is_known
