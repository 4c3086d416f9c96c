// A hash table from byte strings to lists of numbers, which threads share.
#pragma once
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Keys are laid out for little-endian processors."
#endif

namespace streamds {

constexpr uint64_t MIXER = 0x9E3779B97F4A7C15;
constexpr size_t KEY_BYTES = 16;

// A string of up to 15 bytes is its own key, with its size in the last byte. A longer one has its hash and its size.
struct Key {
    uint64_t low, high;
};

// The key of the first `size` of `readable` bytes.
inline Key key_of(const uint8_t* data, size_t size, size_t readable) {
    static constexpr uint64_t MASKS[] = {~0ull, ~0ull, 0, 0};
    Key key{}, mask;
    if (size >= KEY_BYTES) {
        for (size_t at = 0; at < size; at += 8) {  // The last chunk overlaps the one before, to stay within the string.
            std::memcpy(&mask.low, data + std::min(at, size - 8), 8);
            key.low = (key.low ^ mask.low) * MIXER;
            key.low ^= key.low >> 32;
        }
        return {key.low, size | 0xFFull << 56};
    }
    if (readable >= KEY_BYTES) std::memcpy(&key, data, KEY_BYTES);
    else
        for (size_t at = 0; at < size; at++) (at < 8 ? key.low : key.high) |= uint64_t(data[at]) << at % 8 * 8;
    std::memcpy(&mask, reinterpret_cast<const uint8_t*>(MASKS) + KEY_BYTES - size, KEY_BYTES);
    return {key.low & mask.low, (key.high & mask.high) | uint64_t(size) << 56};
}

inline uint64_t hash_of(Key key) { return key.low * MIXER + key.high * 0xD6E8FEB86659FD93; }

struct Entry {
    const int32_t* values;  // Null if the key was not found.
    uint32_t count, flag;
};

// It has no lock. A thread claims an empty slot, fills it and publishes it by one atomic write, after which the slot
// never changes. So another thread, or the child of a fork, sees either all of an entry or nothing of it.
class WordTable {
  public:
    static constexpr uint32_t INLINE = 3;
    struct Slot {
        Key key;
        int32_t values[INLINE];  // If there are more, or the key is long, the first is their place in `spilled`.
        std::atomic<uint32_t> state;  // 0 if empty, 1 if claimed, and then 4 * (count + 1) + flag.
    };

    // Works in zeroed memory. Half of it holds slots, and the rest what does not fit in them.
    void place_in(uint8_t* memory, size_t size) {
        while ((mask + 1) * 4 * sizeof(Slot) <= size) mask = 2 * mask + 1, shift--;
        slots = reinterpret_cast<Slot*>(memory + -uintptr_t(memory) % sizeof(Slot));  // None straddles a cache line.
        spilled = reinterpret_cast<int32_t*>(slots + mask + 1);
        capacity = (size - (mask + 2) * sizeof(Slot)) / 4;
    }

    size_t size() const { return count; }
    bool is_half_full() const { return count > mask / 2 || used > capacity / 2; }
    bool is_full() const { return count > mask / 4 * 3 || used > capacity; }

    // Where a key most likely is. That begins to load, so that several keys can wait for memory side by side.
    const Slot* fetch(Key key) const {
        const Slot* slot = slot_for(key, 0);
#if defined(__GNUC__)
        __builtin_prefetch(slot);
#endif
        return slot;
    }

    // How many values a slot holds in itself for this key. Above INLINE, the key needs `find`.
    static uint32_t inline_count(const Slot* slot, Key key) {
        uint32_t count = slot->state.load(std::memory_order_acquire) / 4 - 1;
        return (slot->key.low ^ key.low) | (slot->key.high ^ key.high) | key.high >> 63 ? ~0u : count;
    }

    Entry find(Key key, const uint8_t* data, size_t size) const {
        for (int probe = 0; probe < MOST_PROBES; probe++) {
            const Slot* slot = slot_for(key, probe);
            uint32_t state = slot->state.load(std::memory_order_acquire), count = state / 4 - 1;
            if (state == 0) break;
            if (state == 1 || slot->key.low != key.low || slot->key.high != key.high) continue;
            const int32_t* values = size < KEY_BYTES && count <= INLINE ? slot->values : spilled + slot->values[0];
            if (size < KEY_BYTES || !std::memcmp(values + count, data, size)) return {values, count, state & 3};
        }
        return {};
    }

    // Adds a key that `find` missed, if it fits. Threads that race may each add it, which only wastes a slot.
    void insert(Key key, const uint8_t* data, size_t size, Entry entry) {
        size_t rest = size < KEY_BYTES ? 0 : size, needed = entry.count + (rest + 3) / 4, place = 0;
        bool spills = rest || entry.count > INLINE;
        if (is_full() || needed > capacity / 16) return;  // One huge word must not push out all the others.
        if (spills && (place = used.fetch_add(needed)) + needed > capacity) return;
        for (int probe = 0; probe < MOST_PROBES; probe++) {
            Slot* slot = slot_for(key, probe);
            uint32_t empty = 0;
            if (slot->state.load() || !slot->state.compare_exchange_strong(empty, 1)) continue;
            slot->key = key, slot->values[0] = int32_t(place);
            int32_t* end = std::copy_n(entry.values, entry.count, spills ? spilled + place : slot->values);
            std::copy_n(data, rest, reinterpret_cast<uint8_t*>(end));
            slot->state.store(4 * (entry.count + 1) + entry.flag % 4, std::memory_order_release);
            count++;
            return;
        }
    }

    // Adds the entries that another table has published.
    void add_all(const WordTable& other) {
        for (const Slot* slot = other.slots; slot <= other.slots + other.mask; slot++) {
            uint32_t state = slot->state.load(std::memory_order_acquire), count = state / 4 - 1;
            if (state < 4) continue;
            size_t size = slot->key.high >> 63 ? slot->key.high << 8 >> 8 : slot->key.high >> 56;
            const int32_t* values = size < KEY_BYTES && count <= INLINE ? slot->values : other.spilled + slot->values[0];
            insert(slot->key, reinterpret_cast<const uint8_t*>(values + count), size, {values, count, state & 3});
        }
    }

  private:
    static constexpr int MOST_PROBES = 64;  // Keys that were made to collide are left out, and slow no others down.
    Slot* slot_for(Key key, int probe) const { return slots + (((hash_of(key) >> shift) + probe) & mask); }

    Slot* slots;
    int32_t* spilled;
    size_t mask = 1, shift = 63, capacity;
    char apart[64];  // Writing the counters must not take the fields above out of other cores' caches.
    std::atomic<size_t> used{0}, count{0};
};

}  // namespace streamds
