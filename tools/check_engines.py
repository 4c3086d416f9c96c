#!/usr/bin/env python
"""Search at length for a text on which a fast engine and the tokenizers library disagree.

Run it after any change to streamds/text/engines, and before widening the range of tokenizers:

    python tools/check_engines.py                       # every sample structure, with every kind of added token
    python tools/check_engines.py --unicode             # and every character, in several contexts
    python tools/check_engines.py google-t5/t5-small    # only these structures, hub names or paths
"""

import argparse
import os
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

import tokenizers

from streamds.text import load_tokenizer
from streamds.text.tokenizers.files import ModelFiles
from tests.text import samples


def report(title: str, original: tokenizers.Tokenizer, texts: list[str], ranges: bool) -> int:
    tokenizer = load_tokenizer(original)
    if tokenizer.engine == "reference":
        print(f"{title:48}reference")
        return 0
    wrong = samples.differences(tokenizer, original, texts)
    guarded = tokenizer.guarded_texts
    if ranges:
        wrong += samples.range_differences(tokenizer, original, texts)
    print(f"{title:48}{tokenizer.engine:11}{guarded / len(texts):6.1%} guarded {len(wrong):6} wrong", flush=True)
    for text in sorted(wrong, key=len)[:5]:
        print(f"    {text!a}")
    return len(wrong)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizers", nargs="*", default=list(samples.FAMILIES))
    parser.add_argument("--texts", type=int, default=20_000, help="random texts for each tokenizer and set of tokens")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--unicode", action="store_true", help="also try every character")
    options = parser.parse_args()
    print(f"seed {options.seed}")

    wrong = 0
    for name in options.tokenizers:
        plain = samples.sample(name) if name in samples.FAMILIES else ModelFiles(name).backend()
        plain.no_padding(), plain.no_truncation()
        if load_tokenizer(plain).engine == "reference":
            print(f"{name:48}reference")
            wrong += name in samples.FAMILIES and samples.FAMILIES[name][0] != "reference"
            continue
        for kind, tokens in samples.ADDED.items():
            for split in (False, True):
                original = tokenizers.Tokenizer.from_str(plain.to_str())
                original.add_tokens(tokens)
                original.encode_special_tokens = split
                texts = samples.awkward_texts(options.texts, options.seed, samples.added_tokens(original)[-10:])
                wrong += report(f"{name}, {kind}{', split' * split}", original, texts, ranges=True)
        if options.unicode:
            # Planes 4 to 13 are empty, and 15 and 16 are private.
            codes = [*range(0xD800), *range(0xE000, 0x40000), *range(0xE0000, 0xE1000), 0xF0000, sys.maxunicode]
            texts = [samples.in_contexts(chr(code)) for code in codes]
            wrong += report(f"{name}, every character", samples.showing_cuts(plain), texts, ranges=False)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
