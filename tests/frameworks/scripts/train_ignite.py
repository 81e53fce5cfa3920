import sys

import progress
import torch
from ignite.engine import Events, create_supervised_trainer
from ignite.handlers import Checkpoint, DiskSaver, global_step_from_engine

model = progress.network()
optimizer = torch.optim.Adam(model.parameters())
trainer = create_supervised_trainer(model, optimizer, torch.nn.CrossEntropyLoss())
disk = DiskSaver("out", require_empty=False)
best = Checkpoint(
    {"model": model},
    disk,
    "best",
    score_function=lambda engine: progress.score(engine.state.epoch - 1),
    score_name="accuracy",
    n_saved=2,
    global_step_transform=global_step_from_engine(trainer),
)
state = {"model": model, "optimizer": optimizer, "trainer": trainer, "best": best}
last = Checkpoint(state, disk, n_saved=2, include_self=True)
trainer.add_event_handler(Events.EPOCH_STARTED, lambda: progress.begin(trainer.state.epoch - 1))
trainer.add_event_handler(Events.EPOCH_COMPLETED, best)
trainer.add_event_handler(Events.EPOCH_COMPLETED, last)
if sys.argv[1:]:
    Checkpoint.load_objects(state | {"checkpointer": last}, sys.argv[1])
trainer.run(progress.loader(), max_epochs=progress.EPOCHS)
model.load_state_dict(torch.load(best.last_checkpoint))
