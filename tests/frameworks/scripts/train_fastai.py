import sys
from pathlib import Path

import progress
import torch
from fastai.basics import Callback, DataLoaders, Learner
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import SaveModelCallback


class Report(Callback):
    def before_train(self):
        progress.begin(self.epoch)


data = progress.loader().dataset
learner = Learner(
    DataLoaders.from_dsets(data, data, bs=16, num_workers=0),
    progress.network(),
    loss_func=torch.nn.CrossEntropyLoss(),
    path="out",
)
start = 0
if sys.argv[1:]:
    name = Path(sys.argv[1]).stem
    learner.load(name, weights_only=False)
    start = int(name.removeprefix("model_")) + 1
saver = SaveModelCallback(every_epoch=True, with_opt=True)
learner.fit(progress.EPOCHS, start_epoch=start, cbs=[Report(), CSVLogger(append=True), saver])
