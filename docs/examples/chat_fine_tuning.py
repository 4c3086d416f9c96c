"""Fine-tune SmolLM2 on packed chats, with loss on the assistant's turns only.

    python docs/examples/chat_fine_tuning.py chats.json
    python docs/examples/chat_fine_tuning.py sharegpt.json --column conversations

Each record of the input holds a conversation, in the ``messages`` layout or in ShareGPT's. Needs transformers.
"""

import argparse
import tempfile
from itertools import islice

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import streamds as sds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("chats")
    parser.add_argument("--column", default="messages")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)

    with tempfile.TemporaryDirectory() as folder:
        stream = (
            sds.convert(args.chats, folder)
            .shuffle()
            .tokenize(tokenizer, messages=args.column, max_length=args.length)
            .pack(args.length, too_long="drop")
            .repeat()
            .batch(args.batch_size)
        )
        loader = sds.Loader(stream, num_workers=1)
        for step, batch in enumerate(islice(loader, args.steps), 1):
            # With its cache on, the model would let the chats of a pack attend to each other.
            loss = model(**batch.to(device)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            chats, targets = sum(map(len, batch.rows)), int((batch["labels"] != -100).sum())
            print(f"step {step}: loss {loss.item():.3f} on {targets} tokens of {chats} chats")
        print(loader.stats)


if __name__ == "__main__":
    main()
