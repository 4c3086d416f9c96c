# distutils: language = c++
# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The loops of the fast engines and of packing. They run without the GIL, and threads may share their objects.

Offsets and lengths that come from Python are checked before they are used, and text need not be valid UTF-8.
Nothing here knows Unicode. What a tokenizer does to a character is looked up in a table that Python fills.

C++ throws when memory runs out, which aborts the process unless the call is declared ``except +``. Cython declares the
methods of ``vector`` so. It does not guard the copy of a vector, which its conversion from a list makes too, so that
is not used here. Nor does it guard a member's constructor, so a member that allocates is made with ``new``.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memmove
from libcpp.algorithm cimport reverse
from libcpp.string cimport string
from libcpp.vector cimport vector

import numpy as np

from streamds.buffers import pooled

cdef extern from *:
    """
    #if defined(__GNUC__)
    #define prefetch(address) __builtin_prefetch(address)
    #else
    #define prefetch(address) ((void)0)
    #endif
    """
    void prefetch(const void* address) noexcept nogil  # Begins to load memory into the cache. It never faults.

include "arrays.pxi"
include "runs.pxi"
include "table.pxi"
include "trie.pxi"
include "models.pxi"
include "bpe.pxi"
include "speller.pxi"
include "look_up.pxi"
include "encoding.pxi"
