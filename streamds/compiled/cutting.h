// Cutting text into pieces, by the automata that text/engines/patterns.py makes of a tokenizer's patterns.
#pragma once
#include <cstddef>
#include <vector>

#include "table.h"

namespace streamds {

constexpr uint32_t CHARACTERS = 0x110000, PAGE = 64;  // Characters are learned a page at a time.
// What is known of a character: its class, which is 0 until it is learned, and flags that pass on to its text.
constexpr uint8_t CLASS = 63, GUARDED = 64, COMPOSES = 128;

// Reads one character and moves past it. A byte that begins none gives CHARACTERS.
inline uint32_t decode(const uint8_t*& at, const uint8_t* end) {
    uint32_t lead = *at++;
    if (lead < 0x80) return lead;
    int more = 1 + (lead >= 0xE0) + (lead >= 0xF0);
    if (lead < 0xC2 || lead > 0xF4 || end - at < more) return CHARACTERS;
    uint32_t code = lead & (0x3F >> more), strays = 0;
    for (int next = 0; next < more; next++) code = code << 6 | (at[next] & 0x3F), strays |= at[next] ^ 0x80;
    if (strays > 0x3F || !(code >> (5 * more + 1)) || code >= CHARACTERS || code >> 11 == 0x1B) return CHARACTERS;
    at += more;
    return code;
}

inline bool is_inside_character(uint8_t byte) { return (byte & 0xC0) == 0x80; }

// The automata read a symbol for each byte. It is 128 + 2 * class, plus 1 where a piece begins. The later bytes of a
// character have class 0. An ASCII byte that begins no piece may also stand for itself, so most text is only copied.
struct Cutter {
    static constexpr ptrdiff_t LANES = 8, LANE = 136, BLOCK = LANES * LANE, TABLE = 1 << 16;

    const uint8_t* characters;
    const uint16_t* tables;  // For each pattern, one automaton that reads backwards and one that reads forwards.
    size_t patterns;

    // Turns a copy of a text into its symbols. Returns its flags, and adds the pages that are yet to be learned.
    uint8_t classify(uint8_t* symbols, size_t size, std::vector<uint32_t>& unlearned) const {
        uint8_t flags = 0;
        for (const uint8_t *at = symbols, *end = symbols + size; at < end;) {
            uint64_t eight[2];
            for (; end - at >= 16; at += 16)
                if (std::memcpy(eight, at, 16), (eight[0] | eight[1]) & 0x8080808080808080) break;
            while (at < end && *at < 0x80) at++;
            while (at < end && *at >= 0x80) {
                uint8_t* symbol = symbols + (at - symbols);
                uint32_t code = decode(at, end);
                uint8_t known = code < CHARACTERS ? characters[code] : GUARDED | 1;
                if (!known) unlearned.push_back(code / PAGE);
                flags |= known, symbol[0] = 128 + 2 * (known & CLASS);
                size_t last = at - symbol - 1;
                if (last) symbol[1] = symbol[last] = symbol[last / 2 + 1] = 128;
            }
        }
        if (size) symbols[0] = (symbols[0] < 128 ? 128 + 2 * (characters[symbols[0]] & CLASS) : symbols[0]) | 1;
        return flags & ~CLASS;
    }

    // Sets the lowest bit of `cuts` where a piece begins. `size` is a multiple of BLOCK.
    void cut(const uint8_t* symbols, uint16_t* cuts, uint16_t* ahead, size_t size) const {
        for (size_t pattern = 0; pattern < patterns; pattern++) {
            const uint16_t* backwards = tables + 2 * pattern * TABLE;
            if (pattern) run<-1>(backwards, cuts + size - 1, ahead + size - 1, size);
            else run<-1>(backwards, symbols + size - 1, ahead + size - 1, size);
            run<1>(backwards + TABLE, ahead, cuts, size);
        }
    }

    // A table maps a state and a symbol, as the high and the low byte, to the next state and the symbol to write.
    // Each step waits for the one before. So several lanes run side by side, each from a guess at its first state, and
    // are then corrected until they agree with what they wrote, which takes a few steps.
    template <int DIRECTION, class Symbol>
    static void run(const uint16_t* table, const Symbol* in, uint16_t* out, ptrdiff_t size) {
        auto step = [&](size_t last, ptrdiff_t at) {
            std::memcpy(&last, in + DIRECTION * at, 1);  // One instruction replaces the low byte.
            return table[last];
        };
        for (ptrdiff_t block = 0; block < size; block += BLOCK) {
            size_t last[LANES] = {};
            for (ptrdiff_t at = block; at < block + LANE; at++)
#pragma GCC unroll 8
                for (int lane = 0; lane < LANES; lane++)
                    out[DIRECTION * (at + lane * LANE)] = last[lane] = step(last[lane], at + lane * LANE);
            for (ptrdiff_t first = block ? block : LANE; first < block + BLOCK; first += LANE)
                for (ptrdiff_t at = first; at < first + LANE; at++) {
                    uint16_t right = step(out[DIRECTION * (at - 1)], at);
                    if (right == out[DIRECTION * at]) break;
                    out[DIRECTION * at] = right;
                }
        }
    }
};

}  // namespace streamds
