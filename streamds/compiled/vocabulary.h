// What a BPE tokenizer knows: its tokens, and those that are found in the text before it is cut.
#pragma once
#include <cstdio>
#include <stdexcept>
#include <string>

#include "cutting.h"
#include "merges.h"

namespace streamds {

constexpr uint8_t LSTRIP = 1, RSTRIP = 2, SKIPPED = 4;  // An added token's flags, beside those for its text.
// Which parts of a text get a space before them. EVERY is for all between added tokens that are not normalized. The
// others are for those that begin with no space: all between any added tokens, or only one that begins the text.
enum { NO_PREFIX, EVERY, BARE, FIRST_BARE };

class AddedTokens {
  public:
    struct Match {
        const uint8_t *start, *stop;
        int32_t id;
        uint8_t flags;
    };

    void add(const std::string& content, int32_t id, uint8_t flags) {
        uint32_t node = 0;
        for (uint8_t byte : content) {
            if (trie.get(pair_of(node, byte)) == ABSENT) trie.set(pair_of(node, byte), ++nodes);
            node = uint32_t(trie.get(pair_of(node, byte)));
        }
        bool is_twin = trie.get(pair_of(node, END)) != ABSENT;
        trie.set(pair_of(node, END), pair_of(id, is_twin ? GUARDED : flags));
        uint8_t first = content.at(0);
        only_first = begins.empty() || only_first == first ? first : -1;
        begins.resize(1 << 16);
        if (content.size() > 1) begins[first << 8 | uint8_t(content[1])] = true;
        else std::fill_n(&begins[first << 8], 256, true);
    }

    // The leftmost token, and of those the longest. If there is none, the match starts at `end`.
    Match find(const uint8_t* at, const uint8_t* end) const {
        for (; !begins.empty() && at < end; at++) {
            if (only_first < 0)
                while (at + 1 < end && !begins[at[0] << 8 | at[1]]) at++;
            else if (!(at = static_cast<const uint8_t*>(std::memchr(at, only_first, end - at)))) break;
            Match match{};
            uint64_t node = 0, token;
            for (const uint8_t* next = at; next < end && (node = trie.get(pair_of(node, *next++))) != ABSENT;)
                if ((token = trie.get(pair_of(node, END))) != ABSENT)
                    match = {at, next, int32_t(token >> 32), uint8_t(token)};
            if (match.start) return match;
        }
        return {end, end, -1, 0};
    }

  private:
    static constexpr uint32_t END = 256;
    NumberMap trie;  // From a node and a byte to a node, and from a node and END to a token's id and flags.
    uint32_t nodes = 0;
    std::vector<uint8_t> begins;  // Whether a token may begin with two bytes.
    int only_first = -1;  // The byte that all tokens begin with, if there is one.
};

struct Vocabulary {
    NumberMap merges;
    bool by_character, takes_whole;  // Whether merging begins with characters, and is skipped for a token.
    int prefix;
    int32_t byte_ids[256];  // Negative for a byte that has no token.
    AddedTokens added[2];  // Those that are found in the text as it is, and once it is normalized.
    std::vector<std::string> tokens;  // By id.
    std::vector<uint32_t> sizes;  // Of the text that each stands for.
    // Whether some token has two bytes side by side. If not, no merge crosses there, so a text may be cut there.
    std::vector<uint8_t> joins = std::vector<uint8_t>(1 << 16);
    NumberMap ids;  // By a token's hash, or by the next number if another token has that.

    void add(const std::string& token, int64_t id) {
        if (id < 0 || id >> 24) throw std::invalid_argument("An id is negative or too large.");
        if (tokens.size() <= size_t(id)) tokens.resize(id + 1);
        if (!tokens[id].empty()) throw std::invalid_argument("Two tokens have one id.");
        const uint8_t* bytes = reinterpret_cast<const uint8_t*>((tokens[id] = token).data());
        uint64_t hash = hash_of(key_of(bytes, token.size(), token.size()));
        while (ids.get(hash) != ABSENT) hash++;
        ids.set(hash, id);
        for (size_t at = 1; at < token.size(); at++) joins[bytes[at - 1] << 8 | bytes[at]] = true;
    }

    // A piece's id, or -1.
    int32_t id_of(const void* piece, size_t size) const {
        uint64_t hash = hash_of(key_of(static_cast<const uint8_t*>(piece), size, size));
        for (uint64_t id; (id = ids.get(hash)) != ABSENT; hash++)
            if (tokens[id].size() == size && !std::memcmp(tokens[id].data(), piece, size)) return int32_t(id);
        return -1;
    }

    // Lets the two parts of a token merge, if both are tokens. Of equal pairs the last wins, as in the reference.
    void add_merge(const std::string& token, size_t cut, uint32_t rank) {
        int32_t left = id_of(token.data(), cut), right = left < 0 ? -1 : id_of(&token[cut], token.size() - cut);
        if (right < 0) return;
        if (by_character && (is_byte(tokens[left]) || is_byte(tokens[right])))
            throw std::invalid_argument("It merges the bytes that it falls back on.");
        merges.set(pair_of(left, right), pair_of(rank, id_of(token.data(), token.size())));
    }

    // Lets any two tokens that spell this one merge.
    void add_merges(const std::string& token, uint32_t rank) {
        for (size_t cut = 1; cut < token.size(); cut++) add_merge(token, cut, rank);
    }

    // The last step of loading. The token for a byte has the size of one, however it is spelled.
    void find_bytes() {
        for (const std::string& token : tokens) sizes.push_back(uint32_t(token.size()));
        for (int byte = 0; byte < 256; byte++) {
            char name[KEY_BYTES] = {char(byte)};
            byte_ids[byte] = id_of(name, by_character ? std::snprintf(name, sizeof name, "<0x%02X>", byte) : 1);
            if (byte_ids[byte] >= 0) sizes[byte_ids[byte]] = 1;
        }
        if (by_character && id_of(" ", 1) < 0) throw std::invalid_argument("It has no token for a space.");
    }

    static bool is_byte(const std::string& token) { return token.size() == 6 && !token.compare(0, 3, "<0x"); }

    // Puts a piece's ids in `merger.ids`. False leaves the piece to the reference.
    bool encode(const uint8_t* piece, size_t size, Merger& merger) const {
        int32_t id = takes_whole ? id_of(piece, size) : -1;
        merger.ids.assign(id >= 0, id);
        if (id >= 0 || size >> 31) return id >= 0;
        for (const uint8_t *at = piece, *next = piece, *end = piece + size; at < end; at = next) {
            if (by_character) decode(next, end), id = id_of(at, next - at);
            else next++;
            if (id >= 0) merger.ids.push_back(id);
            for (; id < 0 && at < next; at++) {
                if (byte_ids[*at] < 0) return false;
                merger.ids.push_back(byte_ids[*at]);
            }
        }
        merger.merge(merges);
        return true;
    }
};

}  // namespace streamds
