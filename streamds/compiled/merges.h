// The heart of BPE: joining neighbouring tokens by rank.
#pragma once
#include <vector>

#include "table.h"

namespace streamds {

constexpr uint64_t ABSENT = ~0ull;

inline uint64_t pair_of(uint32_t high, uint32_t low) { return uint64_t(high) << 32 | low; }

// A hash table of numbers, which is filled before threads share it. A key is in one of two slots (cuckoo hashing), so
// a look-up has no branch, and several can wait for memory side by side.
class NumberMap {
  public:
    uint64_t get(uint64_t key) const {
        const Slot &first = slot_if_likely(key, 0), &second = slot_if_likely(key, 1);
        return (first.value | -uint64_t(first.key != key)) & (second.value | -uint64_t(second.key != key));
    }

    void set(uint64_t key, uint64_t value) {
        Slot moving{key, value};
        size_t place = place_of(key, slots[place_of(key, 1)].key == key);
        for (int moves = 0; moves < 64; moves++) {  // Each key that is pushed out goes to its other slot.
            tags[place] = tag_of(moving.key), std::swap(moving, slots[place]);
            if (moving.value == ABSENT || (!moves && moving.key == key)) return;
            place = place_of(moving.key, place == place_of(moving.key, 0));
        }
        reserve(slots.size() / 2), set(moving.key, moving.value);
    }

    void reserve(size_t count) {
        if (slots.size() > count / 4 * 9) return;
        NumberMap larger;
        while (count / 4 * 9 >> (64 - larger.shift)) larger.shift--;
        larger.slots.resize(size_t(1) << (64 - larger.shift)), larger.tags.resize(larger.slots.size());
        for (Slot slot : slots)
            if (slot.value != ABSENT) larger.set(slot.key, slot.value);
        *this = std::move(larger);
    }

  private:
    struct Slot {
        uint64_t key = ABSENT, value = ABSENT;
    };
    size_t place_of(uint64_t key, bool is_second) const {
        uint64_t mixed = key * MIXER;
        return (is_second ? (mixed ^ mixed >> 32) * MIXER : mixed) >> shift;
    }
    static uint8_t tag_of(uint64_t key) { return uint8_t(key * MIXER >> 32); }
    const Slot& slot_if_likely(uint64_t key, bool is_second) const {
        size_t place = place_of(key, is_second);
        return slots[place & -size_t(tags[place] == tag_of(key))];
    }
    std::vector<Slot> slots = std::vector<Slot>(16);
    std::vector<uint8_t> tags = std::vector<uint8_t>(16);  // These fit in the cache, and spare most reads of a slot.
    size_t shift = 60;
};

// One thread's memory for merging, so that a piece needs no allocation.
class Merger {
  public:
    std::vector<int32_t> ids;  // A piece's first tokens, of which there are fewer than 2**31, and then its last.

    // Joins neighbours: the lowest rank first, and of those the leftmost. `merges` maps two ids to a rank and an id.
    void merge(const NumberMap& merges) {
        const uint32_t size = uint32_t(ids.size());
        size_t leaves = 2;
        while (leaves <= size) leaves *= 2;
        if (tokens.size() < leaves) offers.resize(2 * leaves), tokens.resize(leaves);
        auto offer = [&](uint32_t at) {
            uint64_t merge = merges.get(pair_of(tokens[at].id, tokens[tokens[at].after].id));
            tokens[at].made = int32_t(merge);
            return pair_of(merge >> 32, at);
        };
        auto update = [&](uint32_t at, uint64_t best) {
            size_t node = leaves + at;
            for (offers[node] = best; node > 1; offers[node /= 2] = best) best = std::min(best, offers[node ^ 1]);
        };
        // The tokens stand in a ring, which is closed by one that merges with nothing.
        for (uint32_t at = 0; at < size; at++) tokens[at] = {ids[at], 0, at ? at - 1 : size, at + 1};
        tokens[size] = {-1, 0, 0, 0};
        for (uint32_t at = 0; at < size; at++) offers[leaves + at] = offer(at);
        std::fill_n(&offers[leaves + size], leaves - size, ABSENT);
        for (size_t node = leaves - 1; node; node--) offers[node] = std::min(offers[2 * node], offers[2 * node + 1]);
        while (offers[1] >> 32 != ABSENT >> 32) {
            const uint32_t at = uint32_t(offers[1]), before = tokens[at].before, gone = tokens[at].after;
            tokens[at].id = tokens[at].made, tokens[at].after = tokens[gone].after;
            tokens[tokens[at].after].before = at;
            const uint64_t left = offer(before), right = offer(at);
            update(gone, ABSENT), update(before, left), update(at, right);
        }
        ids.clear();
        for (uint32_t at = 0; at < size; at = tokens[at].after) ids.push_back(tokens[at].id);
    }

  private:
    struct Token {  // It stays at the place of its first part.
        int32_t id, made;  // The second is what it makes with the token after it.
        uint32_t before, after;
    };
    std::vector<Token> tokens;
    // A binary tree. A leaf has the rank of a token's merge with the next, and its place. A node has the least below.
    std::vector<uint64_t> offers;
};

}  // namespace streamds
