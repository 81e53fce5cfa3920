"""Under torchrun: FSDP over gloo, saved by torch.distributed.checkpoint, a shard on each node."""

import hashlib
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

CHECKPOINTS = Path("/checkpoints")
STEPS, SAVE_STEPS = 40, 10

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2))
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


start = max((int(path.name[5:]) for path in CHECKPOINTS.glob("step-*")), default=0)
print(f"starting from {CHECKPOINTS / f'step-{start}' if start else 'step 0'}", flush=True)
if start:
    loaded = state()
    dcp.load(loaded, checkpoint_id=CHECKPOINTS / f"step-{start}")
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )

for step in range(start + 1, STEPS + 1):
    inputs = torch.randn(16, 8, generator=torch.manual_seed(1000 * step + dist.get_rank()))
    torch.nn.functional.mse_loss(model(inputs), inputs[:, :2].sin()).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % SAVE_STEPS == 0:
        dcp.save(state(), checkpoint_id=CHECKPOINTS / f"step-{step}")

weights = b"".join(p.full_tensor().detach().numpy().tobytes() for p in model.parameters())
print(f"final weights {hashlib.sha256(weights).hexdigest()}", flush=True)
dist.destroy_process_group()
