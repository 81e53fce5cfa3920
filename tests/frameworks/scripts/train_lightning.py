"""All defaults, and no line that resumes."""

import progress
import pytorch_lightning as lightning
from lightning_parts import Classifier

lightning.Trainer(max_epochs=progress.EPOCHS).fit(Classifier())
