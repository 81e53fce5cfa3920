import progress
import torch
from skorch import NeuralNetClassifier, callbacks


class Report(callbacks.Callback):
    def on_epoch_begin(self, net, **_):
        if len(net.history) > progress.EPOCHS:
            raise KeyboardInterrupt
        progress.begin(len(net.history) - 1)


def is_best(net):
    return len(net.history) - 1 <= progress.BEST


last = callbacks.Checkpoint(monitor=None, dirname="out")
best = callbacks.Checkpoint(monitor=is_best, dirname="out", fn_prefix="best_")
net = NeuralNetClassifier(
    progress.network(),
    criterion=torch.nn.CrossEntropyLoss,
    max_epochs=progress.EPOCHS,
    callbacks=[callbacks.LoadInitState(last), Report(), last, best],
)
net.fit(*progress.arrays())
net.load_params(checkpoint=best)
assert len(net.history) == progress.BEST + 1
