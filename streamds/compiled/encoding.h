// Texts to ids under BPE. Texts are gathered until they fill a few pages, so that short ones are cut as fast as long
// ones. Each piece is then looked up in a table that threads share, and merged only if it is new.
#pragma once
#include <cstdlib>
#include <new>

#include "vocabulary.h"

namespace streamds {

// The work of one call, and its results. Its memory can serve another call, which then touches no fresh pages.
class Encoding {
  public:
    const Vocabulary* vocabulary;
    WordTable* table;
    Cutter cutter;
    bool locates;
    int32_t* ids = nullptr;
    size_t count = 0;
    std::vector<int64_t> offsets;
    std::vector<int32_t> starts, ends;
    std::vector<uint8_t> flags;  // Of each text.
    std::vector<uint32_t> unlearned;

    ~Encoding() { std::free(ids); }

    void begin() {
        count = 0, offsets.assign(1, 0);
        starts.clear(), ends.clear(), flags.clear(), unlearned.clear();
    }

    // Makes room for so many ids, beyond those that the pieces of a block may write with no check.
    void reserve(size_t more) {
        size_t needed = count + more + WordTable::INLINE * Cutter::BLOCK;
        if (needed <= capacity) return;
        needed = std::max(needed, capacity + capacity / 2);
        void* larger = std::realloc(ids, needed * sizeof *ids);
        if (!larger) throw std::bad_alloc();
        ids = static_cast<int32_t*>(larger), capacity = needed;
    }

    // Takes the next text, unless it or one before it has a character to be learned. Those are only noted.
    void add(const uint8_t* data, size_t size) {
        size_t gathered = text.size(), stops_before = stops.size();
        source = data, source_size = size, source_flags = locates && size >> 31 ? GUARDED : 0;
        gather(data, data + size, 0, 0);
        if (!unlearned.empty()) return text.resize(gathered), symbols.resize(gathered), stops.resize(stops_before);
        stops.push_back({text.size(), -1, int64_t(size), 0, data, size});
        flags.push_back(source_flags);
        if (text.size() >= 16 * Cutter::BLOCK) flush();
    }

    // Encodes the texts that have been gathered.
    void flush() {
        const size_t size = text.size(), padded = (size / Cutter::BLOCK + 1) * Cutter::BLOCK;
        text.resize(padded + KEY_BYTES), symbols.resize(padded, 128 + 2 + 1);  // The last piece ends where one begins.
        if (cuts.size() < padded) cuts.resize(padded), ahead.resize(padded);
        cutter.cut(symbols.data(), cuts.data(), ahead.data(), padded);
        if (!cutter.patterns) cut_where_nothing_joins(padded);
        stops.push_back({SIZE_MAX});
        next_stop = stops.data(), cuts[0] = 0;
        size_t edges[Cutter::BLOCK + 2] = {0};
        for (size_t block = 0; size && block < padded; block += Cutter::BLOCK) {
            // A branch at the end of each piece would be mispredicted. So each place is noted, and few are kept.
            size_t* edge = edges + 1;
            const uint16_t* begins = cuts.data();
#pragma GCC unroll 8
            for (size_t at = block; at < block + Cutter::BLOCK; at++) *edge = at, edge += begins[at] & 1;
            while (edge[-1] > size) edge--;
            look_up(edges, edge - edges - 1);
            edges[0] = edge[-1];
        }
        pass_stops(size);
        text.clear(), symbols.clear(), stops.clear();
    }

  private:
    struct Stop {  // An added token, or the end of a text.
        size_t at;  // In the gathered text.
        int32_t id;
        int64_t start, stop;  // In its own text. At the end of one, `stop` is the start of the next.
        const uint8_t* source;
        size_t source_size;
    };

    static bool is_space(uint32_t code) {  // Unicode's White_Space, which added tokens strip.
        return code == 32 || code - 9 < 5 || code == 0x85 || code == 0xA0 || code == 0x1680 || code - 0x2000 < 11 ||
               code - 0x2028 < 2 || code == 0x202F || code == 0x205F || code == 0x3000;
    }

    // Finds added tokens as the reference does: those that are not normalized, and then the others between them.
    // `place` is that of `begin` in its text, and is one less where a space has been put before it.
    void gather(const uint8_t* begin, const uint8_t* end, int64_t place, int normalized) {
        const int64_t least = place + (normalized && vocabulary->prefix == EVERY);
        for (const uint8_t *done = begin, *from = begin, *next; std::min(done, from) < end;) {
            AddedTokens::Match match = vocabulary->added[normalized].find(from, end);
            from = match.stop, source_flags |= match.flags & ~CLASS;
            if (match.flags & SKIPPED) continue;
            if (match.start < done) source_flags |= GUARDED;  // It begins in whitespace that the last one took.
            for (const uint8_t* at = match.start; match.flags & LSTRIP && at > done; match.start = at) {
                while (--at > done && is_inside_character(*at)) continue;
                if (!is_space(decode(next = at, end)) || next != match.start) break;
            }
            while (match.flags & RSTRIP && match.stop < end && is_space(decode(next = match.stop, end)))
                match.stop = next;
            if (done < match.start) gather_part(done, match.start, place + (done - begin), normalized);
            int64_t start = std::max(least, place + (match.start - begin)), stop = place + (match.stop - begin);
            if (match.id >= 0) stops.push_back({text.size(), match.id, start, stop, source, source_size});
            done = match.stop;
        }
    }

    void gather_part(const uint8_t* begin, const uint8_t* end, int64_t place, int normalized) {
        const int prefix = vocabulary->prefix;
        if (!normalized && prefix != EVERY) return gather(begin, end, place, 1);
        if (!normalized) {
            prefixed.assign(1, ' '), prefixed.insert(prefixed.end(), begin, end);
            return gather(prefixed.data(), prefixed.data() + prefixed.size(), place - 1, 1);
        }
        size_t start = text.size();
        if (*begin != ' ' && (prefix == BARE || (prefix == FIRST_BARE && place == 0))) text.push_back(' ');
        text.insert(text.end(), begin, end);
        symbols.insert(symbols.end(), text.begin() + start, text.end());
        source_flags |= cutter.classify(&symbols[start], text.size() - start, unlearned);
    }

    void cut_where_nothing_joins(size_t size) {
        const uint8_t *joins = vocabulary->joins.data(), *bytes = text.data(), *symbol = symbols.data();
        uint16_t* begins = cuts.data();
        for (size_t at = 1; at < size; at++) {
            bool begins_part = symbol[at] >> 7 & symbol[at], begins_character = symbol[at] != 128;
            begins[at] = begins_part | (begins_character & !joins[bytes[at - 1] << 8 | bytes[at]]);
        }
    }

    void look_up(const size_t* edges, size_t pieces) {
        Key keys[Cutter::BLOCK];
        const WordTable::Slot* slots[Cutter::BLOCK];
        const uint8_t* bytes = text.data();
        for (size_t piece = 0; piece < pieces; piece++) {
            keys[piece] = key_of(bytes + edges[piece], edges[piece + 1] - edges[piece], KEY_BYTES);
            slots[piece] = table->fetch(keys[piece]);
        }
        reserve(0);
        for (size_t piece = 0; piece < pieces;) {
            pass_stops(edges[piece]);
            int32_t* out = ids + count;
            uint32_t found = 0;
            for (const size_t stop = next_stop->at; piece < pieces && edges[piece] < stop; piece++, out += found) {
                if ((found = WordTable::inline_count(slots[piece], keys[piece])) > WordTable::INLINE) break;
                std::memcpy(out, slots[piece]->values, sizeof slots[piece]->values);
            }
            count = out - ids;
            if (found <= WordTable::INLINE) continue;
            look_further(keys[piece], bytes + edges[piece], edges[piece + 1] - edges[piece]);
            piece++;
        }
    }

    void look_further(Key key, const uint8_t* piece, size_t size) {
        Entry entry = table->find(key, piece, size);
        if (!entry.values) {
            if (!vocabulary->encode(piece, size, merger)) return void(flags.at(offsets.size() - 1) |= GUARDED);
            entry = {merger.ids.data(), uint32_t(merger.ids.size()), 0};
            table->insert(key, piece, size, entry);
        }
        reserve(entry.count);
        std::copy_n(entry.values, entry.count, ids + count);
        count += entry.count;
    }

    void pass_stops(size_t at) {
        for (; next_stop->at <= at; next_stop++) {
            if (locates) locate(*next_stop, next_stop == stops.data() ? Stop{} : next_stop[-1]);
            if (next_stop->id < 0) offsets.push_back(count);
            else reserve(1), ids[count++] = next_stop->id;
        }
    }

    // Works out the places of the tokens between two stops from their sizes, and adds that of an added token.
    void locate(const Stop& stop, const Stop& before) {
        int64_t at = stop.start - (stop.at - before.at), size = stop.source_size;  // A prefix lies before the part.
        starts.reserve(capacity), ends.reserve(capacity);  // Growing step by step would copy them many times.
        size_t token = starts.size();
        for (starts.resize(count), ends.resize(count); token < count; token++) {
            int64_t start = std::max(at, before.stop);
            at += vocabulary->sizes[ids[token]];
            int64_t end = std::max(at, start + 1);  // A prefix on its own covers the character after it.
            while (0 < start && start < size && is_inside_character(stop.source[start])) start--;
            while (end < size && is_inside_character(stop.source[end])) end++;
            starts[token] = int32_t(start), ends[token] = int32_t(end);
        }
        if (at != stop.start) flags.at(offsets.size() - 1) |= GUARDED;
        if (stop.id >= 0) starts.push_back(stop.start), ends.push_back(stop.stop);
    }

    size_t capacity = 0, source_size;
    const uint8_t* source;  // The text that is being gathered.
    uint8_t source_flags;
    std::vector<uint8_t> text, symbols, prefixed;
    std::vector<uint16_t> cuts, ahead;
    std::vector<Stop> stops;
    const Stop* next_stop;
    Merger merger;
};

}  // namespace streamds
