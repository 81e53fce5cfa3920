"""Laid out as the usual Lightning and Hydra template is, with a dated folder for each start."""

import hydra
import progress
import pytorch_lightning as lightning
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from lightning_parts import Classifier

ConfigStore.instance().store("train", {"ckpt_path": None})


@hydra.main(version_base="1.3", config_name="train")
def main(config):
    folder = HydraConfig.get().runtime.output_dir
    best = lightning.callbacks.ModelCheckpoint(
        f"{folder}/checkpoints",
        "epoch_{epoch:03d}",
        monitor="val/score",
        mode="max",
        auto_insert_metric_name=False,
    )
    last = lightning.callbacks.ModelCheckpoint(f"{folder}/checkpoints", "last")
    logger = lightning.loggers.CSVLogger(folder, name="csv")
    trainer = lightning.Trainer(max_epochs=progress.EPOCHS, callbacks=[best, last], logger=logger)
    trainer.fit(Classifier(), ckpt_path=config.ckpt_path)


main()
