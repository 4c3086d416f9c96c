# BPE over characters: the ids of one piece of text.

@cython.final
cdef class BPE(Model):
    """Begins with a token for each character, and merges them.

    Args:
        prefix, suffix: What a token has if it is not the first of its piece, and if it is the last.
        takes_whole: Whether a piece that is a token is taken as it is, with no merge.
    """

    cdef NumberMap* merges
    cdef vector[uint32_t] prefix, suffix
    cdef bint takes_whole

    def __cinit__(self, dict ids not None, list merges not None, str prefix not None, str suffix not None, takes_whole):
        self.trie, self.takes_whole = Trie(list(ids), list(ids.values())), takes_whole
        append_codes(self.prefix, prefix)
        append_codes(self.suffix, suffix)
        self.merges = new NumberMap()
        for rank, (left, right) in enumerate(merges):  # Of equal pairs the last wins, as in the reference.
            self.merges.set(pair_of(ids[left], ids[right]), pair_of(rank, ids[left + right.removeprefix(prefix)]))

    def __dealloc__(self):
        del self.merges

    cdef bint encode(self, Scratch& scratch, vector[int32_t]& ids) except -1 nogil:
        cdef size_t at, size = scratch.piece.size()
        cdef int32_t id = self.trie.id_of(scratch.piece.data(), size) if self.takes_whole else NONE
        if id != NONE:
            ids.push_back(id)
            return True
        if size >> 31:  # Too long to merge.
            return False
        scratch.merger.ids.clear()
        for at in range(size):
            scratch.token.clear()
            if at:
                scratch.token.insert(scratch.token.end(), self.prefix.begin(), self.prefix.end())
            scratch.token.push_back(scratch.piece[at])
            if at == size - 1:
                scratch.token.insert(scratch.token.end(), self.suffix.begin(), self.suffix.end())
            id = self.trie.id_of(scratch.token.data(), scratch.token.size())
            if id == NONE:  # What becomes of an unknown character depends on several settings.
                return False
            scratch.merger.ids.push_back(id)
        scratch.merger.merge(self.merges[0])
        ids.insert(ids.end(), scratch.merger.ids.begin(), scratch.merger.ids.end())
        return True
