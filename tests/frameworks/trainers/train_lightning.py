import pytorch_lightning as lightning
import torch
from common import DIRECTORY, STEPS, begin_step, finish_torch, torch_loss, torch_model


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.optimizer = torch_model()

    def training_step(self, *_):
        begin_step(self.global_step)
        self.log("score", float(self.global_step), on_epoch=True, on_step=False, batch_size=1)
        return torch_loss(self.model, self.global_step)

    def configure_optimizers(self):
        return self.optimizer


saver = lightning.callbacks.ModelCheckpoint(
    DIRECTORY, monitor="score", mode="max", save_top_k=2, save_last=True
)
trainer = lightning.Trainer(
    max_epochs=STEPS, accelerator="cpu", callbacks=[saver], logger=False, enable_progress_bar=False
)
module = Module()
trainer.fit(module, torch.utils.data.DataLoader([0]), ckpt_path="last")
torch.load(saver.best_model_path)
finish_torch(module)
