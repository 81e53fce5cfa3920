import torch
from common import DIRECTORY, STEPS, begin_step, finish_torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Report(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        begin_step(state.global_step)


def rows(count, low):
    return [{"input_ids": row, "labels": row} for row in torch.randint(low, low + 16, (count, 8))]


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
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    ),
    train_dataset=rows(8 * STEPS, 0),
    # Other tokens, so that the best checkpoint is an early one and must survive every restore.
    eval_dataset=rows(8, 16),
    callbacks=[Report()],
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(DIRECTORY))
assert trainer.state.best_global_step < STEPS // 2
finish_torch(trainer.model)
