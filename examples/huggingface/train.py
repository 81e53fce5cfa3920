"""A tiny GPT-2 learns to add, with Hugging Face's Trainer. It knows nothing of Piton."""

import argparse
import hashlib
from pathlib import Path

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

ALPHABET = "0123456789+="


def encode(text):
    return [ALPHABET.index(character) for character in text]


def sums():
    lines = [f"{a:02}+{b:02}={a + b:03}" for a in range(50) for b in range(50)]
    return [{"input_ids": encode(line), "labels": encode(line)} for line in lines]


class WriteSample(TrainerCallback):
    def __init__(self, directory):
        self.directory = directory

    @torch.no_grad()
    def on_save(self, args, state, control, model, **kwargs):
        if not state.is_world_process_zero:
            return
        model.eval()
        tokens = encode("17+25=")
        for _ in range(3):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        model.train()
        text = "".join(ALPHABET[token] for token in tokens)
        (self.directory / f"step-{state.global_step}.txt").write_text(f"{text}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="/checkpoints")
    parser.add_argument("--samples", type=Path, default="/samples")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-steps", type=int, default=100)
    options = parser.parse_args()
    for directory in (options.output, options.samples):
        directory.mkdir(parents=True, exist_ok=True)

    set_seed(0)
    size = {"n_positions": 9, "n_embd": 64, "n_layer": 2, "n_head": 4}
    config = GPT2Config(vocab_size=len(ALPHABET), bos_token_id=None, eos_token_id=None, **size)
    trainer = Trainer(
        model=GPT2LMHeadModel(config),
        args=TrainingArguments(
            output_dir=str(options.output),
            max_steps=options.steps,
            save_steps=options.save_steps,
            save_total_limit=2,
            logging_steps=options.save_steps,
            learning_rate=3e-3,
            per_device_train_batch_size=32,
            disable_tqdm=True,
            use_cpu=True,
        ),
        train_dataset=sums(),
        callbacks=[WriteSample(options.samples)],
    )

    checkpoint = get_last_checkpoint(options.output)
    print(f"starting from {checkpoint or 'step 0'}", flush=True)
    trainer.train(resume_from_checkpoint=checkpoint)

    trainer.save_model(options.output / "final")
    if trainer.is_world_process_zero():
        weights = (options.output / "final" / "model.safetensors").read_bytes()
        print(f"final weights {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    main()
