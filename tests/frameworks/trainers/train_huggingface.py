import torch
from common import DIRECTORY, STEPS, begin_step, finish
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Report(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        begin_step(state.global_step)


def rows(count):
    return [{"input_ids": row, "labels": row} for row in torch.randint(32, (count, 8))]


torch.manual_seed(0)
config = GPT2Config(vocab_size=32, n_positions=8, n_embd=64, n_layer=2, n_head=2)
trainer = Trainer(
    model=GPT2LMHeadModel(config),
    args=TrainingArguments(
        str(DIRECTORY),
        max_steps=STEPS,
        learning_rate=1e-3,
        eval_strategy="steps",
        eval_steps=1,
        save_steps=1,
        save_total_limit=2,
        load_best_model_at_end=True,
        metric_for_best_model="score",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    ),
    train_dataset=rows(8 * STEPS),
    eval_dataset=rows(8),
    # The best checkpoint is an early one, which must survive every restore.
    compute_metrics=lambda _: {"score": -abs(trainer.state.global_step - 2)},
    callbacks=[Report()],
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(DIRECTORY))
best = trainer.model.state_dict()
last = load_file(DIRECTORY / f"checkpoint-{STEPS}/model.safetensors")
finish(tensor.numpy() for tensor in [*best.values(), *last.values()])
