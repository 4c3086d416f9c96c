"""Jobs under TRL's trainers, ours and the stock ones."""

import json
import logging.handlers
import os
import signal
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import datasets
import torch
import transformers
import trl

import streamds as sds
from streamds.integrations import trl as ours
from streamds.integrations.transformers import TrainerMixin
from tests.integrations.jobs import tiny
from tests.integrations.jobs.hugging_face import arguments, example, outcome
from tests.integrations.post_training_rows import CASES, ROWS
from tests.text.samples import sample

datasets.disable_progress_bars()


@cache
def _backend():
    return sample("gpt2").to_str()


def tokenizer(template="smollm2", adds=""):
    """``adds`` is the layout of special tokens around a text, as in "<s> $A"."""
    import tokenizers

    backend = tokenizers.Tokenizer.from_str(_backend())
    backend.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>", "<pad>"])
    backend.decoder = tokenizers.decoders.ByteLevel()
    if adds:
        ids = [(token, backend.token_to_id(token)) for token in ("<s>", "<|im_end|>")]
        backend.post_processor = tokenizers.processors.TemplateProcessing(adds, special_tokens=ids)
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<pad>")
    made.bos_token = "<s>" if "<s>" in adds else None
    made.chat_template = (Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja").read_text()
    return made


def model(vocabulary, kind=transformers.LlamaForCausalLM):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return kind(transformers.LlamaConfig(vocab_size=vocabulary, num_labels=1, initializer_range=0.3, **sizes))


def length_reward(completions, id, **_):
    return [float(len(str(completion)) % 5 + number % 3) for completion, number in zip(completions, id, strict=True)]


def build(kind, folder, data, config=(), *, library=ours, trainer=None, tokens=(), **given):
    processor = tokenizer(**dict(tokens))
    config = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "learning_rate": 1e-2, **dict(config)}
    config = {"logging_strategy": "steps", "logging_steps": 1, "bf16": False, "gradient_checkpointing": False, **config}
    if kind in ("DPO", "KTO") and not config.get("precompute_ref_log_probs"):
        given["ref_model"] = model(len(processor))
    if kind == "GRPO":
        config = {"num_generations": 4, "max_completion_length": 4, **config}
        given.setdefault("reward_funcs", length_reward)
    trained = model(len(processor), *[transformers.LlamaForSequenceClassification] * (kind == "Reward"))
    args = arguments(str(folder), getattr(trl, f"{kind}Config"), **config)
    trainer = trainer or getattr(library, f"{kind}Trainer")
    made = trainer(trained, args=args, train_dataset=data, processing_class=processor, **given)
    made.remove_callback(transformers.PrinterCallback)
    return made


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def against_stock(folder, kind):
    """By case, the losses of training and evaluation: ours, and those of the stock trainer."""
    results = {}
    for name, case in CASES.items():
        if case.kind != kind:
            continue
        rows, found = ROWS[case.rows], []
        config = {"num_train_epochs": 1, "train_sampling_strategy": "sequential", **case.config}
        stock = datasets.Dataset.from_list(rows)
        for library, data in ((ours, sds.from_rows(rows)), (trl, stock)):
            is_stock_kto = case.kind == "KTO" and library is trl
            training = data.to_iterable_dataset() if is_stock_kto else data  # It would shuffle a Dataset in any case.
            trainer = build(case.kind, folder, training, config, library=library, tokens=case.tokens, **case.given)
            if case.kind == "KTO":
                trainer._shuffles = lambda stream: False
            trainer.train()
            scores = {} if case.kind == "GRPO" else trainer.evaluate(data)
            found.append([*losses(trainer), scores.get("eval_loss", 0), trainer.state.epoch])
        results[name] = found
    return results


def _recording(trainer, path, kill_at):
    """Notes each step's rows. Rank 0 is killed in place of its ``kill_at``-th step."""
    step = trainer.training_step

    def training_step(model, inputs, *others):
        if tiny.rank() == 0 and path.exists() and len(path.read_text().splitlines()) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        with path.open("a") as log:
            is_prompts = isinstance(inputs, list)
            print(json.dumps([row["id"] for row in inputs] if is_prompts else inputs["input_ids"].tolist()), file=log)
        return step(model, inputs, *others)

    trainer.training_step = training_step


def train(folder, run, kind, rows, config, checkpoint=None, kill_at=None):
    data = sds.from_rows(ROWS[rows])
    config = {"save_strategy": "steps", "save_steps": 1, "num_train_epochs": 2, **config}
    trainer = build(kind, Path(folder, run), data, config, eval_dataset={"few": data[:7]})
    _recording(trainer, Path(folder, f"{run}-{tiny.rank()}.jsonl"), kill_at)
    trainer.train(resume_from_checkpoint=checkpoint)
    return losses(trainer), trainer.state.global_step, trainer.evaluate()["eval_few_loss"]


def generation_groups(folder):
    """The ids that reward functions saw at each generation, in training and then in evaluation."""
    seen = []

    def reward(completions, id, prompts, answer, **_):
        assert prompts == [ROWS["prompts"][number]["prompt"] for number in id]
        assert answer == [None if number % 2 else "even" for number in id]
        seen.append(id)
        return length_reward(completions, id)

    data = sds.from_rows(ROWS["prompts"]).map(lambda row: {} if row["id"] % 2 else {"answer": "even"})
    config = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "num_iterations": 2}
    config |= {"num_train_epochs": 1, "shuffle_dataset": False, "num_generations_eval": 3}
    config |= {"per_device_eval_batch_size": 6}
    trainer = build("GRPO", folder, data.filter(lambda row: row["id"] < 10), config, reward_funcs=reward)
    steps = trainer.train().global_step
    trainer.evaluate(data[:7])
    return seen, steps


def ready_made(folder):
    """Losses on streams that the user tokenized, and on the raw rows."""
    pairs, chats, config = (
        sds.from_rows(ROWS["chat pairs"]).drop("margin"),
        sds.from_rows(ROWS["chats"]),
        {"max_steps": 3},
    )
    config["train_sampling_strategy"] = "sequential"
    tokenized = pairs.tokenize_completions(tokenizer())
    found = {}
    for kind in ("DPO", "Reward"):
        for name, data in {"raw": pairs, "rows": tokenized, "batches": sds.Loader(tokenized.batch(4))}.items():
            found[kind, name] = _trained(build(kind, folder, data, config))
    tokenized = chats.tokenize(tokenizer(), messages="messages")
    for name, data in {"raw": tokenized, "rows": tokenized.pack(512), "batches": tokenized.batch(99)}.items():
        found["SFT", name] = _trained(build("SFT", folder, data, {"max_steps": 1, "per_device_train_batch_size": 99}))
    return found


def _trained(trainer):
    trainer.train()
    return losses(trainer)


def other_layouts(folder):
    """First batches: of SFT on chats in three layouts, and of DPO on raw and on tokenized rows, with its counts."""

    def first_batch(kind, data, **config):
        loader = build(kind, folder, data, {"max_steps": 1, **config}).get_train_dataloader()
        return {name: value.tolist() for name, value in next(iter(loader)).items()}, loader.stats

    chat, roles = ROWS["chats"][0]["messages"], {"user": "human", "assistant": "gpt"}
    shared = [{"from": roles[message["role"]], "value": message["content"]} for message in chat]
    layouts = ({"messages": chat}, {"conversations": shared}, {"messages": chat, "prompt": "A", "chosen": "B"})
    supervised = [first_batch("SFT", sds.from_rows([row]), assistant_only_loss=True)[0] for row in layouts]
    pair = ROWS["chat pairs"][1]
    muted = sds.from_rows([pair | {name: [pair[name][0] | {"weight": 0}] for name in ("chosen", "rejected")}])
    pairs = [first_batch("DPO", data) for data in (muted, muted.tokenize_completions(tokenizer()))]
    return supervised, [*pairs, first_batch("KTO", muted)]


def first_rows(folder):
    """The start tokens in DPO's lines, KTO's first labels, and the prompts of one rank of two tensor-parallel pairs."""

    def first_batch(trainer):
        return next(iter(trainer.get_train_dataloader()))

    trainer = build("DPO", folder, sds.from_rows(ROWS["opened texts"][:4]), tokens={"adds": "<s> $A"})
    starts = (first_batch(trainer)["input_ids"] == trainer.processing_class.bos_token_id).sum(1).tolist()
    rated = sds.from_rows([row | {"label": row["id"] > 10} for row in ROWS["rated texts"]]).filter(bool)
    labels = first_batch(build("KTO", folder, rated, {"per_device_train_batch_size": 10}))["label"]
    trainer = build("GRPO", folder, sds.from_rows(ROWS["prompts"]), {"shuffle_dataset": False})
    trainer._tp_size, trainer.args.generation_batch_size = 2, 16
    trainer.accelerator = SimpleNamespace(process_index=3, num_processes=4)
    return starts, set(map(bool, labels)), [row["id"] for row in first_batch(trainer)]


def collators(folder):
    used = []

    def noting(name, collate):
        return lambda rows: used.append((name, sorted(rows[0]))) or collate(rows)

    class OwnDPO(ours.DPOTrainer):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.data_collator = noting("DPO", self.data_collator)

    class Builds(transformers.Trainer):
        def __init__(self, model, args, train_dataset):
            collate = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
            super().__init__(model, args, noting("mixin", collate), train_dataset)

    class Mixed(TrainerMixin, Builds):
        pass

    build("DPO", folder, sds.from_rows(ROWS["text pairs"][:4]), {"max_steps": 1}, trainer=OwnDPO).train()
    texts = sds.from_rows(ROWS["texts"][:4]).tokenize(tokenizer())
    Mixed(model(len(tokenizer())), arguments(folder, max_steps=1), texts).train()
    return used


def counts(folder):
    """What the loader counted, and the notices, in an epoch of pairs that have faults."""
    good, notices = ROWS["text pairs"][0], []
    rows = [good, good | {"rejected": good["chosen"]}, good | {"prompt": "long " * 99}, good | {"chosen": "long " * 99}]
    handler = logging.Handler()
    handler.emit = lambda record: notices.append(record.getMessage())
    logging.getLogger("streamds").addHandler(handler)
    trainer = build("DPO", folder, sds.from_rows(rows), {"max_length": 64, "num_train_epochs": 1})
    trainer.train()
    return trainer.callback_handler.train_dataloader.stats, "\n".join(notices)


def dpo_example(folder):
    """The steps that a run of the example logs, and those of a longer one in the same folder."""
    base, output, rows = Path(folder, "base"), Path(folder, "run"), Path(folder, "pairs.jsonl")
    model(len(tokenizer())).save_pretrained(base)
    tokenizer().save_pretrained(base)
    rows.write_text("".join(json.dumps(row) + "\n" for row in ROWS["text pairs"]))
    options = [str(rows), f"--model={base}", f"--output={output}"]
    return [example("dpo", [*options, f"--steps={steps}"]).count("'loss'") for steps in (2, 3)]


def refusals(folder):
    def run(kind, data, config=(), **given):
        data = sds.from_rows(ROWS[data]) if isinstance(data, str) else data
        return outcome(lambda: build(kind, folder, data, {"max_steps": 1, **dict(config)}, **given).train())

    class OwnPreparation(ours.SFTTrainer):
        def _prepare_dataset(self, dataset, *others):
            return dataset

    class PlainGRPO(TrainerMixin, trl.GRPOTrainer):
        def __init__(self, *arguments, train_dataset, **options):
            super().__init__(*arguments, train_dataset=datasets.Dataset.from_list(ROWS["prompts"]), **options)
            self.train_dataset = train_dataset

    pair, batches = ROWS["text pairs"][0], sds.from_rows(ROWS["texts"]).tokenize("bytes", style="causal").batch(2)
    triples = sds.from_rows([pair]).tokenize_completions("bytes", completions=["chosen", "rejected", "prompt"])
    rated, ids = ROWS["rated texts"][0], sds.from_rows(ROWS["ids"])
    whole, chat_pair = ROWS["whole texts"][0], ROWS["chat pairs"][0]
    (lines := Path(folder, "late.jsonl")).write_text(f"{json.dumps(whole)}\n{json.dumps(pair)}\n")
    found = {
        "first, which has no 'prompt', but line 2": run("DPO", sds.open(lines)),
        "a margin in every row or in none": run("Reward", sds.from_rows([pair | {"margin": 1.0}, pair])),
        "a chat that has no question": run("Reward", sds.from_rows([chat_pair | {"prompt": "Why?"}])),
        "row 1 of memory has -1 as its 'label'": run("KTO", sds.from_rows([rated | {"label": n} for n in (1, -1)])),
        "needs a 'prompt' beside": run("KTO", sds.from_rows([rated]).drop("prompt")),
        "one completion and a 'label'": run("KTO", sds.from_rows([pair]).tokenize_completions("bytes")),
        "null as its 'prompt'": run("GRPO", "questions"),
        "list of messages in 'messages'": run("SFT", sds.from_rows([{"messages": "[]"}])),
        "Leave shift=True out": run("SFT", ids.pack(32, shift=True, end_id=1)),
        "'rejected' is null": run("DPO", sds.from_rows([pair, pair | {"rejected": None}])),
        "needs rows with 'chosen' and 'rejected'": run("Reward", "texts"),
        "'completion' and 'label'": run("KTO", "completions"),
        "dataset_text_field": run("SFT", "text pairs"),
        "formatting_func has no effect": run("SFT", "chats", formatting_func=str),
        "no rows": run("SFT", sds.from_rows(ROWS["texts"])[:0]),
        "too few rows": run("DPO", "text pairs", {"max_length": 2, "max_steps": -1}),
        "precompute_ref_log_probs=True": run("DPO", "text pairs", {"precompute_ref_log_probs": True}),
        "batch_rebalance": run("SFT", "texts", {"train_sampling_strategy": "batch_rebalance"}),
        "split_batches": run("SFT", "texts", {"accelerator_config": {"split_batches": True}}),
        "packing=True cannot be applied to a stream": run("SFT", batches, {"packing": True}),
        "padding_free=True cannot be applied to a Loader": run("SFT", sds.Loader(batches), {"padding_free": True}),
        "Pass its stream": run("SFT", sds.Loader(sds.from_rows(ROWS["texts"]))),
        "which lines of these batches": run("DPO", triples.batch(2)),
        "needs 2 completion(s)": run("DPO", triples),
        "OwnPreparation prepares": run("SFT", "texts", trainer=OwnPreparation),
        "without batch": run("GRPO", sds.from_rows(ROWS["prompts"]).batch(2)),
        "fewer than the 4 prompts": run("GRPO", sds.from_rows(ROWS["prompts"][:3]), {"generation_batch_size": 16}),
        "integrations.trl.GRPOTrainer": run("GRPO", "prompts", trainer=PlainGRPO),
    }
    # This process ends with the job, so TRL need not be put right again.
    trl.__version__, notices = "1.22.0", logging.handlers.BufferingHandler(100)
    logging.getLogger("streamds").addHandler(notices)
    build("SFT", folder, ids, {"max_steps": 1}).train()
    found["this is TRL 1.22.0"] = " ".join(record.getMessage() for record in notices.buffer)
    del trl.DPOTrainer._prepare_dataset, trl.data_utils._pack_bfd
    trl.RewardTrainer._set_signature_columns_if_needed = lambda self: setattr(self, "_signature_columns", ["ids"])
    return found | {
        "DPOTrainer has no _prepare_dataset": run("DPO", "text pairs"),
        "has no _pack_bfd": run("SFT", "texts", {"packing": True}),
        "does not take chosen_ids": run("Reward", "text pairs"),
    }
