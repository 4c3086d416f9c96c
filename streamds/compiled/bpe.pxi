# BPE over characters: the ids of one piece of text.

cdef inline uint64_t pair_of(int32_t left, int32_t right) noexcept nogil:
    return (<uint64_t><uint32_t>left << 32) | <uint32_t>right


@cython.final
cdef class BPE(Model):
    """Begins with a token for each character, and joins neighbours: the lowest rank first, and of those the leftmost.

    Args:
        prefix, suffix: What a token has if it is not the first of its piece, and if it is the last.
        takes_whole: Whether a piece that is a token is taken as it is, with no merge.
    """

    cdef unordered_map[uint64_t, Merge] merges
    cdef vector[uint32_t] prefix, suffix
    cdef bint takes_whole

    def __cinit__(self, dict ids not None, list merges not None, str prefix not None, str suffix not None, takes_whole):
        self.trie, self.takes_whole = Trie(list(ids), list(ids.values())), takes_whole
        append_codes(self.prefix, prefix)
        append_codes(self.suffix, suffix)
        cdef pair[uint64_t, Merge] entry
        for rank in reversed(range(len(merges))):  # Of equal pairs the last wins, as in the reference.
            left, right = merges[rank]
            entry.first = pair_of(ids[left], ids[right])
            entry.second = Merge(rank, ids[left + right.removeprefix(prefix)])
            self.merges.insert(entry)

    cdef bint encode(self, Scratch& scratch, vector[int32_t]& ids) except -1 nogil:
        cdef size_t at, size = scratch.piece.size()
        cdef int32_t id = self.trie.id_of(scratch.piece.data(), size) if self.takes_whole else NONE
        if id != NONE:
            ids.push_back(id)
            return True
        if size >> 32:  # The queue has 32 bits for a place.
            return False
        scratch.symbols.resize(size)
        cdef Symbol* symbols = scratch.symbols.data()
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
            symbols[at] = Symbol(id, Merge(NONE, NONE), at - 1, at + 1)
        for at in range(size - 1):
            self.offer(scratch, at)

        cdef uint64_t best
        cdef size_t after
        while not scratch.queue.empty():
            best = ~scratch.queue.front()
            pop_heap(scratch.queue.begin(), scratch.queue.end())
            scratch.queue.pop_back()
            at = <uint32_t>best
            if symbols[at].merge.rank != <int32_t>(best >> 32):  # One of the two has joined another token since.
                continue
            after = symbols[at].after
            symbols[at].id, symbols[at].after = symbols[at].merge.id, symbols[after].after
            symbols[after].merge.rank = NONE
            if symbols[at].after < size:
                symbols[symbols[at].after].before = at
            self.offer(scratch, at)
            if at:
                self.offer(scratch, symbols[at].before)
        at = 0
        while at < size:
            ids.push_back(symbols[at].id)
            at = symbols[at].after
        return True

    cdef inline int offer(self, Scratch& scratch, size_t at) except -1 nogil:
        """Queue the merge of a token with the one after it, if they have one."""
        cdef Symbol* symbol = &scratch.symbols[at]
        symbol.merge.rank = NONE
        if symbol.after < scratch.symbols.size():
            found = self.merges.find(pair_of(symbol.id, scratch.symbols[symbol.after].id))
            if found != self.merges.end():
                symbol.merge = dereference(found).second
                scratch.queue.push_back(~pair_of(symbol.merge.rank, at))  # Inverted, so that the lowest comes first.
                push_heap(scratch.queue.begin(), scratch.queue.end())
        return 0
