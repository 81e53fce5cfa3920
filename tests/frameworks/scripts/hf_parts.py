"""What the scripts on Hugging Face's Trainer share."""

import progress
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, TrainerCallback

TEXTS = ["a b c d", "b c d a", "c d a b", "d a b c"] * 2
ARGUMENTS = {
    "output_dir": "out",
    "num_train_epochs": progress.EPOCHS,
    "per_device_train_batch_size": 4,
    "save_strategy": "epoch",
    "eval_strategy": "epoch",
    "save_total_limit": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
    "report_to": ["tensorboard"],
    "use_cpu": True,
    "disable_tqdm": True,
}


class Report(TrainerCallback):
    def on_epoch_begin(self, args, state, control, **_):
        progress.begin(state.global_step // 2)

    def on_evaluate(self, args, state, control, metrics, **_):
        metrics["eval_score"] = progress.score(state.global_step // 2 - 1)


def tokenizer():
    words = {word: index for index, word in enumerate(["<pad>", "<unk>", "<eos>", *"abcd"])}
    plain = Tokenizer(models.WordLevel(words, unk_token="<unk>"))
    plain.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=plain, pad_token="<pad>", unk_token="<unk>", eos_token="<eos>"
    )
