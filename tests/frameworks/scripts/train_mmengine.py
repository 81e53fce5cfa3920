import progress
import torch
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner


class Classifier(BaseModel):
    def __init__(self):
        super().__init__()
        self.network = progress.network()

    def forward(self, inputs, labels, mode):
        outputs = self.network(inputs)
        loss = torch.nn.functional.cross_entropy(outputs, labels)
        return {"loss": loss} if mode == "loss" else outputs


class Score(BaseMetric):
    def process(self, batch, outputs):
        self.results.append(0)

    def compute_metrics(self, results):
        return {"accuracy": progress.score(runner.epoch - 1)}


class Report(Hook):
    def before_train_epoch(self, runner):
        progress.begin(runner.epoch)


saver = {"type": "CheckpointHook", "interval": 1, "max_keep_ckpts": 2, "save_best": "accuracy"}
runner = Runner(
    Classifier(),
    work_dir="out",
    train_dataloader=progress.loader(),
    val_dataloader=progress.loader(),
    optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.01, "momentum": 0.9}},
    train_cfg={"by_epoch": True, "max_epochs": progress.EPOCHS},
    val_cfg={},
    val_evaluator=[Score()],
    default_hooks={"checkpoint": saver | {"rule": "greater"}},
    custom_hooks=[Report()],
    resume=True,
)
runner.train()
