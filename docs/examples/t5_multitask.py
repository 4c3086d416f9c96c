"""Fine-tune t5-small on a mixture of sentiment and translation, prompted and tokenized as the rows are read.

    python docs/examples/t5_multitask.py train.tsv train.en.gz train.fr.gz --checkpoint run.pt

The sentiment file has the columns ``sentence`` and ``label`` (0 negative, 1 positive), as SST-2 does. The other two
are aligned lines whose names end in their languages' codes, as Multi30k's do. With ``--checkpoint``, a second run goes
on where the first stopped. Needs transformers.
"""

import argparse
import tempfile
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import streamds as sds

LANGUAGES = {"en": "English", "fr": "French", "de": "German", "ro": "Romanian"}


def language(path):
    codes = [suffix[1:] for suffix in Path(path).suffixes if suffix[1:] in LANGUAGES]
    if not codes:
        raise SystemExit(f"{path} should be named like train.en or train.fr.gz, with one of {', '.join(LANGUAGES)}.")
    return codes[-1]


def tasks(args, folder):
    source, target = language(args.source), language(args.target)
    sentiment = sds.convert(args.sentiment, folder / "sentiment").prompt(
        input=["sst2 sentence: {{ sentence }}", "Is this review positive or negative? {{ sentence }}"],
        target="{{ ['negative', 'positive'][label] }}",
    )
    translation = sds.convert([args.source, args.target], folder / "translation").prompt(
        input=f"translate {LANGUAGES[source]} to {LANGUAGES[target]}: {{{{ {source} }}}}", target=f"{{{{ {target} }}}}"
    )
    return {"sentiment": sentiment, "translation": translation}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentiment")
    parser.add_argument("source")
    parser.add_argument("target")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--checkpoint", type=Path)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForSeq2SeqLM.from_pretrained(args.model).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    with tempfile.TemporaryDirectory() as folder:
        mixture = sds.mix(tasks(args, Path(folder)), weights={"sentiment": 1, "translation": 3}).shuffle()
        tokens = mixture.tokenize(args.model, "input", target="target", style="seq2seq", max_length=128)
        loader = sds.Loader(tokens.repeat().batch(args.batch_size), num_workers=1)
        parts, done = {"model": model, "optimizer": optimizer, "loader": loader}, 0
        if args.checkpoint and args.checkpoint.exists():
            saved = torch.load(args.checkpoint, map_location=device)
            done = saved["steps"]
            for name, part in parts.items():
                part.load_state_dict(saved[name])

        for batch in islice(loader, args.steps):
            loss = model(**batch.to(device)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            done += 1
            print(f"step {done}: loss {loss.item():.3f}")

        if args.checkpoint:
            torch.save({name: part.state_dict() for name, part in parts.items()} | {"steps": done}, args.checkpoint)
        for name, task in loader.stats["tasks"].items():
            print(f"{name}: {task['rows']} rows, {task['tokens']} tokens")

        tokenizer = AutoTokenizer.from_pretrained(args.model)
        for row in mixture.take(4):
            answer = model.eval().generate(**tokenizer(row["input"], return_tensors="pt").to(device), max_new_tokens=48)
            said = tokenizer.decode(answer[0], skip_special_tokens=True)
            print(f"\n{row['input']}\n  wanted: {row['target']}\n  model:  {said}")


if __name__ == "__main__":
    main()
