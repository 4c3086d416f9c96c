"""Fine-tune a small language model on few-shot prompts of maths problems.

    python docs/examples/gsm8k_few_shot.py train.jsonl test.jsonl

The inputs are GSM8K's files: JSON Lines with a ``question`` and an ``answer``. Needs transformers.
"""

import argparse
import tempfile
from itertools import islice

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import streamds as sds

TEMPLATES = [
    "{% for example in examples %}Question: {{ example.question }}\nAnswer: {{ example.answer }}\n\n{% endfor %}"
    "Question: {{ question }}\nAnswer: ",
    "Solve each problem step by step.\n\n"
    "{% for example in examples %}Q: {{ example.question }}\nA: {{ example.answer }}\n\n{% endfor %}"
    "Q: {{ question }}\nA: ",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shots", type=int, default=4)
    parser.add_argument("--max-length", type=int, default=768)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--test-batches", type=int, default=4)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)

    with tempfile.TemporaryDirectory() as folder:
        train, test = sds.convert(args.train, f"{folder}/train"), sds.convert(args.test, f"{folder}/test")

        def few_shot(problems):
            # A prompt that is too long loses examples first, and only then tokens, from its start.
            return problems.prompt(input=TEMPLATES, examples=train, shots=args.shots).tokenize(
                tokenizer, "input", target="answer", style="causal", max_length=args.max_length
            )

        def test_loss():
            batches = sds.Loader(few_shot(test).take(args.test_batches * args.batch_size).batch(args.batch_size))
            model.eval()
            with torch.no_grad():
                return torch.stack([model(**batch.to(device)).loss for batch in batches]).mean()

        print(few_shot(train)[0]["input"], end="...\n\n")
        print(f"test loss before: {test_loss():.3f}")
        model.train()
        loader = sds.Loader(few_shot(train).shuffle().repeat().batch(args.batch_size), num_workers=1)
        for step, batch in enumerate(islice(loader, args.steps), 1):
            loss = model(**batch.to(device)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"step {step}: loss {loss.item():.3f}")
        print(f"test loss after: {test_loss():.3f}")
        print(loader.stats)


if __name__ == "__main__":
    main()
