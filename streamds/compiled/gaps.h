// Pieces that the table lacks. Each merge waits for memory, so they are put aside, and several are merged side by side.
#pragma once
#include <utility>

#include "vocabulary.h"

namespace streamds {

struct Gap {
    Key key;
    const uint8_t* piece;
    size_t size, text, place;  // The last is where its ids belong among those that were found.
    size_t first, count;  // Its ids in `Gaps::ids`. It has none if it is left to the reference.
    const Gap* twin;  // An earlier gap of the same piece, which was being merged when this one had its turn.
};

class Gaps {
  public:
    std::vector<Gap> all;
    std::vector<int32_t> ids;

    // Finds the ids of all gaps, and adds their pieces to the table.
    void encode(const Vocabulary& vocabulary, WordTable& table) {
        ids.clear(), std::fill_n(merging, LANES, nullptr);
        auto next = all.begin();
        for (bool is_busy = true; std::exchange(is_busy, false);)
            for (size_t lane = 0; lane < LANES; lane++) {
                Merger& merger = mergers[lane];
                if (merging[lane] && !merger.step(vocabulary.merges)) {
                    Gap& gap = *std::exchange(merging[lane], nullptr);
                    const Entry entry{merger.ids.data(), uint32_t(merger.ids.size()), 0};
                    table.insert(gap.key, gap.piece, gap.size, entry), keep(gap, entry);
                }
                for (; !merging[lane] && next != all.end(); next++)
                    if (!is_known(*next, table) && vocabulary.spell(next->piece, next->size, merger.ids))
                        merger.begin(vocabulary.merges), merging[lane] = &*next;
                is_busy |= merging[lane] != nullptr;
            }
        for (Gap& gap : all)
            if (gap.twin) gap.first = gap.twin->first, gap.count = gap.twin->count;
    }

  private:
    // A new word tends to come again soon, so an earlier gap may have added it, or be about to.
    bool is_known(Gap& gap, const WordTable& table) {
        if (Entry entry = table.find(gap.key, gap.piece, gap.size); entry.values) return keep(gap, entry), true;
        for (const Gap* other : merging)
            if (other && other->key.low == gap.key.low && other->size == gap.size)
                if (!std::memcmp(other->piece, gap.piece, gap.size)) gap.twin = other;
        return gap.twin;
    }

    void keep(Gap& gap, Entry entry) {
        gap.first = ids.size(), gap.count = entry.count;
        ids.insert(ids.end(), entry.values, entry.values + entry.count);
    }

    static constexpr size_t LANES = 8;
    Gap* merging[LANES];
    Merger mergers[LANES];
};

}  // namespace streamds
