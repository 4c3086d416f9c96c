// The heart of BPE: joining neighbouring tokens by rank.
#pragma once
#include <functional>
#include <vector>

#include "table.h"

namespace streamds {

constexpr uint64_t ABSENT = ~0ull;

inline uint64_t pair_of(uint32_t high, uint32_t low) { return uint64_t(high) << 32 | low; }

// A hash table of numbers, which is filled before threads share it.
class NumberMap {
  public:
    uint64_t get(uint64_t key) const { return slots[place_of(key)].value; }

    void set(uint64_t key, uint64_t value) {
        if (++count > slots.size() / 2) {
            std::vector<Slot> old(2 * slots.size());
            old.swap(slots), shift--;
            for (Slot slot : old)
                if (slot.value != ABSENT) slots[place_of(slot.key)] = slot;
        }
        slots[place_of(key)] = {key, value};
    }

  private:
    struct Slot {
        uint64_t key = 0, value = ABSENT;
    };
    size_t place_of(uint64_t key) const {
        size_t place = key * MIXER >> shift;
        while (slots[place].key != key && slots[place].value != ABSENT) place = (place + 1) & (slots.size() - 1);
        return place;
    }
    std::vector<Slot> slots = std::vector<Slot>(2);
    size_t count = 0, shift = 63;
};

// One thread's memory for merging, so that a piece needs no allocation.
class Merger {
  public:
    std::vector<int32_t> ids;  // A piece's first tokens, of which there are fewer than 2**32, and then its last.

    // Joins neighbours: the lowest rank first, and of those the leftmost. `merges` maps two ids to a rank and an id.
    void merge(const NumberMap& merges) {
        const uint32_t size = uint32_t(ids.size());
        const bool queues = size > 48;  // Among few tokens, looking at every offer is quicker than keeping a heap.
        if (links.size() < size) offers.resize(size), links.resize(size);
        queue.clear();
        auto offer = [&](uint32_t at) {
            uint64_t merge = links[at].after < size ? merges.get(pair_of(ids[at], ids[links[at].after])) : ABSENT;
            links[at].made = int32_t(merge), offers[at] = merge >> 32 << 32 | at;
            if (queues && merge != ABSENT) {
                queue.push_back(offers[at]);
                std::push_heap(queue.begin(), queue.end(), std::greater<uint64_t>());
            }
        };
        for (uint32_t at = 0; at < size; at++) links[at] = {at - 1, at + 1, 0}, offer(at);
        while (true) {
            uint64_t best = ABSENT;
            if (!queues)
                for (uint32_t at = 0; at < size; at++) best = std::min(best, offers[at]);
            for (; best == ABSENT && !queue.empty(); queue.pop_back()) {
                if (offers[uint32_t(queue[0])] == queue[0]) best = queue[0];  // Or else one of the two has changed.
                std::pop_heap(queue.begin(), queue.end(), std::greater<uint64_t>());
            }
            if (best >> 32 == ABSENT >> 32) break;
            uint32_t at = uint32_t(best), gone = links[at].after;
            ids[at] = links[at].made, links[at].after = links[gone].after, offers[gone] = ABSENT;
            if (links[at].after < size) links[links[at].after].before = at;
            offer(at);
            if (at) offer(links[at].before);
        }
        size_t kept = 0;
        for (uint32_t at = 0; at < size; at = links[at].after) ids[kept++] = ids[at];
        ids.resize(kept);
    }

  private:
    struct Link {  // A token stays at the place of its first part.
        uint32_t before, after;
        int32_t made;  // By merging it with the token after it.
    };
    std::vector<Link> links;
    std::vector<uint64_t> offers, queue;  // The rank of each token's merge with the next, and its place.
};

}  // namespace streamds
