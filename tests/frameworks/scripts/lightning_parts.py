"""What the Lightning scripts share."""

import progress
import pytorch_lightning as lightning
import torch


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = progress.network()

    def on_train_epoch_start(self):
        progress.begin(self.current_epoch)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val/score", progress.score(self.current_epoch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def train_dataloader(self):
        return progress.loader()

    def val_dataloader(self):
        return progress.loader()
