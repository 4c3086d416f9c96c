# A vocabulary by its characters.

cdef enum:
    NONE = -1  # No node, or no id.
    ROOT = 0
    TOKENS_AT_ONCE = 128


cdef struct Node:  # Nodes are the slots of a hash table, and a node's number is its place there.
    uint64_t edge  # Its parent and the character that leads here. It is 0 in an empty slot.
    int32_t id  # Of the token that ends here.
    uint32_t children  # Bit ``code % 32`` is set for each child, which saves most searches for one that is not there.


cdef struct Growth:  # A token that is being added.
    int32_t node
    int32_t id
    size_t at  # Its next character.
    size_t stop


cdef inline uint64_t edge_of(int32_t parent, uint32_t code) noexcept nogil:
    return (<uint64_t>(parent + 1) << 32) | code


@cython.final
cdef class Trie:
    """Finds tokens a character at a time. A token's id is by default its place in the list. It never changes."""

    cdef object memory
    cdef Node* nodes
    cdef size_t mask, room
    cdef readonly size_t size  # One more than the largest id.

    def __cinit__(self, list tokens not None, list ids=None):
        if ids is not None and len(ids) != len(tokens):
            raise ValueError("Each token needs one id.")
        slots = 16 << (len(tokens) // 4).bit_length()
        while not self.build(tokens, ids, slots):
            slots *= 2

    cdef bint build(self, list tokens, list ids, int32_t slots) except -1:
        """False if the tokens would fill more than three quarters of the slots."""
        self.memory = np.zeros(slots * sizeof(Node), np.uint8)
        cdef uint8_t[::1] memory = self.memory
        self.nodes, self.mask = <Node*>&memory[0], slots - 1
        self.nodes[ROOT] = Node(1, NONE, 0)  # No real edge is 1.
        self.room = slots // 4 * 3
        for start in range(0, len(tokens), TOKENS_AT_ONCE):
            stop = min(start + TOKENS_AT_ONCE, len(tokens))
            if not self.add(tokens[start:stop], list(range(start, stop)) if ids is None else ids[start:stop]):
                return False
        return True

    cdef bint add(self, list tokens, list ids) except -1:
        """Add a few tokens, a character of each in turn, so that their nodes are fetched from memory side by side."""
        cdef vector[Growth] growing
        cdef vector[uint32_t] codes
        cdef size_t start, index, kept
        cdef int32_t id, parent
        for token, id in zip(tokens, ids, strict=True):
            if not isinstance(token, str) or id < 0:
                raise ValueError(f"A token must be a string, and its id must not be negative: {token!r}, {id}.")
            start = codes.size()
            append_codes(codes, token)
            if codes.size() > start:
                growing.push_back(Growth(ROOT, id, start, codes.size()))
            self.size = max(self.size, <size_t>id + 1)
        cdef Growth growth
        while not growing.empty():
            kept = 0
            for index in range(growing.size()):
                growth = growing[index]
                parent = growth.node
                growth.node = self.slot_of(edge_of(parent, codes[growth.at]))
                if self.nodes[growth.node].edge == 0:
                    self.room -= 1
                    if self.room == 0:
                        return False
                    self.nodes[growth.node] = Node(edge_of(parent, codes[growth.at]), NONE, 0)
                    self.nodes[parent].children |= 1u << (codes[growth.at] % 32)
                growth.at += 1
                if growth.at == growth.stop:
                    self.nodes[growth.node].id = growth.id  # Of equal tokens the last wins, as in the reference.
                else:
                    prefetch(self.nodes + self.home_of(edge_of(growth.node, codes[growth.at])))
                    growing[kept] = growth
                    kept += 1
            growing.resize(kept)
        return True

    cdef inline size_t home_of(self, uint64_t edge) noexcept nogil:
        return ((edge * MIXER) >> 34) & self.mask

    cdef inline int32_t slot_of(self, uint64_t edge) noexcept nogil:
        """The slot that holds an edge, or else the empty one where it belongs."""
        cdef size_t slot = self.home_of(edge)
        while self.nodes[slot].edge != edge and self.nodes[slot].edge != 0:
            slot = (slot + 1) & self.mask
        return slot

    cdef inline bint may_have_child(self, int32_t node, uint32_t code) noexcept nogil:
        return (self.nodes[node].children >> (code % 32)) & 1

    cdef inline int32_t child(self, int32_t node, uint32_t code) noexcept nogil:
        if not self.may_have_child(node, code):
            return NONE
        node = self.slot_of(edge_of(node, code))
        return node if self.nodes[node].edge else NONE

    cdef inline bint expects(self, int32_t node, uint32_t code) noexcept nogil:
        """Whether there may be such a child. If so, it is on its way into the cache."""
        if not self.may_have_child(node, code):
            return False
        prefetch(self.nodes + self.home_of(edge_of(node, code)))
        return True

    cdef int32_t follow(self, const uint32_t* codes, size_t count) noexcept nogil:
        """The node that these characters lead to."""
        cdef int32_t node = ROOT
        cdef size_t at
        for at in range(count):
            node = self.child(node, codes[at])
            if node == NONE:
                break
        return node

    cdef inline int32_t id_of(self, const uint32_t* codes, size_t count) noexcept nogil:
        """The id of the token that these characters spell, or ``NONE``."""
        cdef int32_t node = self.follow(codes, count)
        return NONE if node == NONE else self.nodes[node].id

    cdef inline size_t longest(self, int32_t node, const uint32_t* codes, size_t count, int32_t* id) noexcept nogil:
        """The length of the longest token that goes on from ``node`` with these characters, or 0. Sets its ``id``."""
        cdef size_t at, length = 0
        for at in range(count):
            node = self.child(node, codes[at])
            if node == NONE:
                break
            if self.nodes[node].id != NONE:
                length, id[0] = at + 1, self.nodes[node].id
        return length

    cdef bint occurs_in(self, const vector[uint32_t]& codes) noexcept nogil:
        cdef size_t start
        cdef int32_t id
        if self.size:
            for start in range(codes.size()):
                if self.longest(ROOT, codes.const_data() + start, codes.size() - start, &id):
                    return True
        return False
