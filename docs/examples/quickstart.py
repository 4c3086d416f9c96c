"""The whole job in small: raw files in, a tiny model trained on two prompted tasks, a stop, and an exact resume."""

import csv
import json
import random
import tempfile
from itertools import islice
from pathlib import Path

import torch

import streamds as sds

STEPS = 150
FRENCH = {"cat": "chat", "dog": "chien", "horse": "cheval", "fish": "poisson", "bird": "oiseau", "mouse": "souris"}
NUMBERS = {"two": "deux", "three": "trois", "four": "quatre", "five": "cinq"}
VERDICTS = [["dull", "awful", "a mess", "too long"], ["great", "lovely", "a joy", "very funny"]]


def write_samples(folder):
    """Files as they might come: reviews as TSV, and phrases as JSON Lines."""
    chance = random.Random(0)
    with open(folder / "reviews.tsv", "w", newline="") as file:
        writer = csv.writer(file, delimiter="\t")
        writer.writerow(["sentence", "label"])
        for label in [0, 1] * 1000:
            thing = chance.choice(["film", "book", "play", "meal"])
            writer.writerow([f"The {thing} was {chance.choice(VERDICTS[label])}.", label])
    with open(folder / "phrases.jsonl", "w") as file:
        for _ in range(2000):
            number, animal = chance.choice(list(NUMBERS)), chance.choice(list(FRENCH))
            pair = {"en": f"{number} x {animal}", "fr": f"{NUMBERS[number]} x {FRENCH[animal]}"}
            file.write(json.dumps({"translation": pair}) + "\n")


def tasks(folder):
    sentiment = sds.open(folder / "reviews").prompt(
        input=["Positive? {{ sentence }} ", "{{ sentence }} Liked it? "], target="{{ ['no', 'yes'][label] }}"
    )
    translate = sds.open(folder / "phrases").prompt(
        input="In French, {{ translation.en }}: ", target="{{ translation.fr }}"
    )
    return sds.mix({"sentiment": sentiment, "translate": translate}, weights={"sentiment": 1, "translate": 2})


class TinyModel(torch.nn.Module):
    def __init__(self, vocabulary=384, width=96):
        super().__init__()
        self.embed = torch.nn.Embedding(vocabulary, width)
        self.remember = torch.nn.GRU(width, width, batch_first=True)
        self.predict = torch.nn.Linear(width, vocabulary)

    def forward(self, input_ids, labels, attention_mask):
        scores = self.predict(self.remember(self.embed(input_ids))[0])
        return torch.nn.functional.cross_entropy(scores[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def main(folder):
    write_samples(folder)
    for name in ("reviews.tsv", "phrases.jsonl"):
        print(f"Converted {name}: {len(sds.convert(folder / name, folder / Path(name).stem))} rows.")

    mixture = tasks(folder).shuffle(buffer=4000, seed=0)
    print("\nRows are prompted as they are read:")
    for row in mixture.take(3):
        print(f"  {row['task']:<10} {row['input']!r} -> {row['target']!r}")

    stream = mixture.repeat().tokenize("bytes", "input", target="target", style="causal").batch(32)
    loader = sds.Loader(stream, num_workers=2)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = TinyModel()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    print("\nTraining, with two workers:")
    for step, batch in enumerate(islice(loader, STEPS), 1):
        loss = model(**batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 25 == 0:
            print(f"  step {step:>3}  loss {loss.item():.3f}")
    shares = ", ".join(f"{task} {shown['row_share']:.0%}" for task, shown in loader.stats["tasks"].items())
    checkpoint = json.dumps(loader.state_dict())
    print(f"Stopped after {STEPS} steps ({shares}). The loader's state is {len(checkpoint)} bytes of JSON.")

    resumed = sds.Loader(stream, num_workers=0)
    resumed.load_state_dict(json.loads(checkpoint))
    unbroken = islice(sds.Loader(stream, num_workers=2), STEPS, STEPS + 100)
    for expected, batch in zip(unbroken, resumed, strict=False):
        if not all(torch.equal(expected[name], batch[name]) for name in expected):
            raise SystemExit("The resumed batches differ.")
    print("\nResumed with no workers: the next 100 batches equal those of a run that never stopped.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
