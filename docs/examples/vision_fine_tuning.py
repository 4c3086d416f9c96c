"""Fine-tune SmolVLM on a mixture of chats with pictures and chats without, and go on from a checkpoint.

    python docs/examples/vision_fine_tuning.py --steps 10
    python docs/examples/vision_fine_tuning.py --steps 20  # Goes on at step 11.
    python docs/examples/vision_fine_tuning.py --pictures questions.jsonl --text chats.jsonl

Rows have ``messages``, and pictures in ``images`` as bytes or as paths beside the file. Without files, it makes up
some coloured squares and sums. Needs transformers and the extra ``media``.
"""

import argparse
import io
from itertools import islice
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import streamds as sds


def exchange(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def squares():
    for colour in ("red", "green", "blue", "yellow", "purple", "orange"):
        file = io.BytesIO()
        Image.new("RGB", (96, 64), colour).save(file, "PNG")
        question = [{"type": "image"}, {"type": "text", "text": "Which colour is this?"}]
        yield {"messages": exchange(question, f"It is {colour}."), "images": [file.getvalue()]}


def sums():
    for number in range(10):
        yield {"messages": exchange(f"What is {number} + {number}?", f"It is {2 * number}.")}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pictures")
    parser.add_argument("--text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--output", type=Path, default="smolvlm-run")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=2e-5)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    processor = AutoProcessor.from_pretrained(args.model)
    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    tasks = {
        "pictures": sds.open(args.pictures) if args.pictures else sds.from_rows(squares()),
        "text": sds.open(args.text) if args.text else sds.from_rows(sums()),
    }
    stream = sds.mix(tasks, weights=[3, 1]).shuffle().repeat().tokenize(processor, messages="messages")
    loader = sds.Loader(stream.batch(args.batch_size), num_workers=2)

    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint, step = args.output / "checkpoint.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu")
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for batch in islice(loader, max(args.steps - step, 0)):
        loss = model(**batch.to(device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        print(f"step {step}: loss {loss.item():.3f} on {', '.join(row.task for row in batch.rows)}")

    args.output.mkdir(parents=True, exist_ok=True)
    torch.save({"step": step, **{name: part.state_dict() for name, part in parts.items()}}, checkpoint)
    loader.close()


if __name__ == "__main__":
    main()
