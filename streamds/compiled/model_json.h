// Reading a BPE model as the tokenizers library writes it. Through Python's objects that takes thrice as long.
#pragma once
#include <string_view>

#include "vocabulary.h"

namespace streamds {

// Appends the bytes of text that the next string of the JSON stands for, and moves past it.
inline void read_token(const uint8_t*& at, const uint8_t* end, bool by_character, std::string& token) {
    constexpr char NEVER = '\xFF';  // No text holds this byte, so it spells what makes a token unreachable.
    for (at = std::find(at, end, '"'), at += at < end; end - at > 1 && *at != '"';) {
        const uint8_t* first = at;
        uint32_t code = decode(at, end);
        if (code == '\\' && (code = *at++) == 'u' && end - at > 4) {  // Only control characters are written so.
            code = std::stoul(std::string(at, at + 4), nullptr, 16), at += 4;
        } else if (size_t escape = std::string_view("btn?fr").find(code); *first == '\\' && escape < 6) {
            code = 8 + escape;
        }
        if (by_character) {
            if (code < 0x80) token += code == ' ' ? NEVER : char(code);
            else if (code == 0x2581) token += ' ';
            else token.append(first, at);
        } else {  // Printable bytes stand for themselves, and the others are numbered from 256 on.
            bool is_printable = code - 33 < 94 || (code - 161 < 95 && code != 173);
            uint32_t other = code - 256;
            token += is_printable ? code : other < 33 ? other : other < 67 ? other + 94 : other == 67 ? 173 : NEVER;
        }
    }
    if (end - at < 2) throw std::invalid_argument("The model's JSON is cut short.");
    at++;
}

// Reads `"vocab":{"a":0,...},"merges":[["a","b"],...]`, from the first brace on.
inline void read_model(const uint8_t* at, const uint8_t* end, Vocabulary& vocabulary) {
    std::string token;
    for (; end - at > 1 && at[1] == '"' && *at != '}'; token.clear()) {
        read_token(at, end, vocabulary.by_character, token);
        int64_t id = 0;
        while (++at < end && *at - unsigned('0') < 10 && !(id >> 32)) id = 10 * id + (*at - '0');
        vocabulary.add(token, id);
    }
    vocabulary.merges.reserve(vocabulary.tokens.size());
    at = std::find(at, end, '[');
    for (uint32_t rank = 0; end - at > 1 && at[1] == '['; rank++, at++, token.clear()) {
        read_token(at, end, vocabulary.by_character, token);
        size_t cut = token.size();
        read_token(at, end, vocabulary.by_character, token);
        vocabulary.add_merge(token, cut, rank);
    }
}

}  // namespace streamds
