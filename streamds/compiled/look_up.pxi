# Texts to ids, a word at a time.

cpdef enum:
    # The part of its text that a word is in.
    INNER = 1
    LAST = 2


cdef struct Gap:  # A word that is left to Python.
    int64_t text
    int64_t position  # Where its values belong among those that were found.
    int64_t start  # In its text.
    int64_t part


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
        The values and their offsets by text; for each text, the parts that have a flagged word; a row for each gap;
        the words of the gaps; and what ``characters`` lacked. Those last two are each bytes and offsets.
    """
    if speller is not None and characters is None:
        raise ValueError("A speller needs a table of characters.")
    cdef size_t text, texts = count_rows(offsets), start, stop, before, index
    cdef bint[256] separates
    for index in range(256):
        separates[index] = index in separators
    value_offsets, flagged = np.zeros(texts + 1, np.int64), np.zeros(texts, np.uint8)
    cdef int64_t[::1] ends = value_offsets[1:]
    cdef uint8_t[::1] flags = flagged
    cdef vector[int32_t] values
    cdef vector[Gap] gaps
    cdef Strings missing = Strings(), unlearned = Strings()
    cdef Scratch scratch
    cdef Range bounds
    cdef Bytes word
    cdef const Entry* entry
    with nogil:
        values.reserve(data.shape[0] // 3)
        for text in range(texts):
            read_range(&offsets[0], text, data.shape[0], &bounds)
            stop = bounds.start
            while stop < bounds.stop:
                start, stop = stop, stop + 1
                while stop < bounds.stop and not (separates[data[stop]] and data[stop - 1] > SPACE):
                    stop += 1
                word, before = Bytes(&data[start], stop - start), values.size()
                entry = words.find(word)
                if entry != NULL:
                    for index in range(entry.count):
                        values.push_back(values_of(entry)[index] + (start - bounds.start if shift else 0))
                    if entry.flag:
                        flags[text] |= INNER if stop < bounds.stop else LAST
                elif speller is not None and speller.spell(word, characters, unlearned, scratch, values):
                    words.insert(word, values.data() + before, values.size() - before, False)
                else:
                    values.resize(before)
                    gaps.push_back(Gap(text, before, start - bounds.start, INNER if stop < bounds.stop else LAST))
                    missing.append(word)
            ends[text] = values.size()
    return (
        to_array(values.data(), values.size(), np.int32),
        value_offsets,
        flagged,
        to_array(gaps.data(), 4 * gaps.size(), np.int64).reshape(-1, 4),
        missing.arrays(),
        unlearned.arrays(),
    )
