# Texts to ids, a word at a time.

cpdef enum:
    # The part of its text that a word is in.
    INNER = 1
    LAST = 2


cdef enum:
    WORDS_AT_ONCE = 64  # Their slots are fetched from memory side by side, which is most of the work.
    BYTES_AT_ONCE = 256


cdef struct Word:
    Key key
    Bytes bytes
    size_t text
    size_t start  # In its text.
    int part


cdef struct Gap:  # A word that is left to Python.
    int64_t text
    int64_t position  # Where its values belong among those that were found.
    int64_t start  # In its text.
    int64_t part


@cython.final
cdef class Search:
    """What one call of ``look_up`` works with, and what it has found so far."""

    cdef Table words, characters
    cdef Speller speller
    cdef bint shift
    cdef const uint8_t* end  # Of the bytes of all texts.
    cdef Scratch scratch
    cdef vector[int32_t] values
    cdef vector[int64_t] lengths
    cdef vector[uint8_t] flags
    cdef vector[Gap] gaps
    cdef Strings missing, unlearned

    cdef int find(self, const Word* words, size_t count) except -1 nogil:
        cdef size_t number, index, before
        cdef const Word* word
        cdef Entry entry
        for number in range(count):
            word, before = words + number, self.values.size()
            entry = self.words.table.find(word.key, word.bytes.data, word.bytes.size)
            if entry.values != NULL:
                for index in range(entry.count):
                    self.values.push_back(entry.values[index] + (word.start if self.shift else 0))
                if entry.flag:
                    self.flags[word.text] |= word.part
            elif self.speller is not None and self.speller.spell(
                word.bytes, self.end - word.bytes.data, self.characters, self.unlearned, self.scratch, self.values
            ):
                entry.values, entry.count = self.values.data() + before, self.values.size() - before
                self.words.table.insert(word.key, word.bytes.data, word.bytes.size, entry)
            else:
                self.values.resize(before)
                self.gaps.push_back(Gap(word.text, before, word.start, word.part))
                self.missing.append(word.bytes)
            self.lengths[word.text] += self.values.size() - before
        return 0


def look_up(
    const uint8_t[::1] data not None,
    const int64_t[::1] offsets not None,
    bytes separators not None,
    Table words not None,
    Speller speller=None,
    Table characters=None,
    bint shift=False,
):
    """Cut texts into words, and join the values that ``words`` has for them.

    A word begins at each of the ``separators`` that follows a byte above 32. One that the table lacks is worked out by
    the ``speller`` from ``characters``, and added. With ``shift``, a word's start in its text is added to its values.

    Returns:
        The values; for each text their number, and the parts that have a flagged word; a row for each gap;
        the words of the gaps; and what ``characters`` lacked. Those last two are each bytes and offsets.
    """
    if speller is not None and characters is None:
        raise ValueError("A speller needs a table of characters.")
    cdef size_t text, texts = count_rows(offsets), start, at, stop, number, found, count = 0
    cdef Search search = Search()
    search.words, search.speller, search.characters, search.shift = words, speller, characters, shift
    search.missing, search.unlearned = Strings(), Strings()
    cdef uint8_t[256] separates = [byte in separators for byte in range(256)]
    cdef Word[WORDS_AT_ONCE] waiting
    cdef Range bounds
    cdef size_t[BYTES_AT_ONCE + 1] ends
    cdef Word* word
    with nogil:
        search.end = &data[0] + data.shape[0]
        search.values.reserve(data.shape[0] // 3)
        search.lengths.resize(texts)
        search.flags.resize(texts)
        for text in range(texts):
            read_range(&offsets[0], text, data.shape[0], &bounds)
            start, at = bounds.start, bounds.start + 1
            while start < bounds.stop:
                # A branch at the end of each word would be mispredicted. So each place is noted, and few are kept.
                stop, found = min(at + BYTES_AT_ONCE, bounds.stop), 0
                while at < stop:
                    ends[found] = at
                    found += separates[data[at]] & (data[at - 1] > SPACE)
                    at += 1
                ends[found] = stop
                for number in range(found + (stop == bounds.stop)):
                    word = waiting + count
                    word.bytes = Bytes(&data[start], ends[number] - start)
                    word.key = key_of(word.bytes.data, word.bytes.size, data.shape[0] - start)
                    word.text, word.start, word.part = text, start - bounds.start, INNER if number < found else LAST
                    words.table.fetch(word.key)
                    start, count = ends[number], count + 1
                    if count == WORDS_AT_ONCE:
                        search.find(waiting, count)
                        count = 0
        search.find(waiting, count)
    return (
        to_array(search.values.data(), search.values.size(), np.int32),
        to_array(search.lengths.data(), texts, np.int64),
        to_array(search.flags.data(), texts, np.uint8),
        to_array(search.gaps.data(), 4 * search.gaps.size(), np.int64).reshape(-1, 4),
        search.missing.arrays(),
        search.unlearned.arrays(),
    )
