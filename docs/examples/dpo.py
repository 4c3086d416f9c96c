"""Teach SmolLM2 to prefer some answers to others, with TRL's DPO.

    python docs/examples/dpo.py preferences.jsonl
    torchrun --nproc-per-node 2 docs/examples/dpo.py preferences.jsonl

Each record of the input has "chosen" and "rejected", and may have "prompt": as texts or as lists of messages. If the
run is stopped, the same command goes on from its last checkpoint. Needs the trl extra.
"""

import argparse

import torch
from transformers.trainer_utils import get_last_checkpoint
from trl import DPOConfig

import streamds as sds
from streamds.integrations.trl import DPOTrainer


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("preferences")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", default="smollm2-dpo")
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    config = DPOConfig(
        args.output,
        max_length=args.length,
        per_device_train_batch_size=args.batch_size,
        max_steps=args.steps,
        logging_steps=1,
        save_steps=10,
        save_total_limit=2,
        use_cpu=not has_gpu,
        bf16=has_gpu,
        model_init_kwargs={"dtype": "float32"},
    )
    trainer = DPOTrainer(args.model, args=config, train_dataset=sds.open(args.preferences).shuffle())
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output))
    trainer.save_model()


if __name__ == "__main__":
    main()
