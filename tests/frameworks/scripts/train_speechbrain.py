import sys
from unittest.mock import MagicMock

import progress
import torch

# No build of torchaudio fits this torch, and no audio is read.
sys.modules["torchaudio"] = MagicMock(__version__="2.9.0")
import speechbrain  # noqa: E402
from speechbrain.utils import checkpoints, epoch_loop, train_logger  # noqa: E402

FOLDER = "results/lstm/1986"


class Classifier(speechbrain.Brain):
    def compute_forward(self, batch, stage):
        return self.modules.model(batch[0])

    def compute_objectives(self, predictions, batch, stage):
        return torch.nn.functional.cross_entropy(predictions, batch[1])

    def on_stage_start(self, stage, epoch):
        if stage == speechbrain.Stage.TRAIN:
            progress.begin(epoch - 1)

    def on_stage_end(self, stage, loss, epoch):
        if stage == speechbrain.Stage.VALID:
            stats = {"ACC": progress.score(epoch - 1)}
            logger.log_stats({"epoch": epoch}, valid_stats=stats)
            self.checkpointer.save_and_keep_only(meta=stats, max_keys=["ACC"])


speechbrain.create_experiment_directory(FOLDER, save_env_desc=False)
logger = train_logger.FileTrainLogger(f"{FOLDER}/train_log.txt")
model, counter = progress.network(), epoch_loop.EpochCounter(progress.EPOCHS)
saver = checkpoints.Checkpointer(f"{FOLDER}/save", {"model": model, "counter": counter})
brain = Classifier(
    {"model": model}, torch.optim.Adam, run_opts={"device": "cpu"}, checkpointer=saver
)
brain.fit(counter, progress.loader(), progress.loader(), progressbar=False)
assert saver.recover_if_possible(max_key="ACC").meta["ACC"] == progress.score(progress.BEST)
