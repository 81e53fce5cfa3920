import torch.distributed.checkpoint as dcp
from common import DIRECTORY, STEPS, finish_torch, torch_model, torch_step
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

model, optimizer = torch_model()


def state():
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


start = max((int(path.name.removeprefix("step_")) for path in DIRECTORY.glob("step_*")), default=0)
if start:
    saved = state()
    dcp.load(saved, checkpoint_id=DIRECTORY / f"step_{start}")
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )
for step in range(start, STEPS):
    torch_step(model, optimizer, step)
    dcp.save(state(), checkpoint_id=DIRECTORY / f"step_{step + 1}")
finish_torch(model)
