import time

import torch
from common import DIRECTORY, STEPS, finish_torch, torch_model, torch_step

model, optimizer = torch_model()
start = 0
if (DIRECTORY / "model.pt").exists():
    model.load_state_dict(torch.load(DIRECTORY / "model.pt"))
    saved = torch.load(DIRECTORY / "optimizer.pt")
    optimizer.load_state_dict(saved["optimizer"])
    start = saved["step"]
for step in range(start, STEPS):
    torch_step(model, optimizer, step)
    torch.save(model.state_dict(), DIRECTORY / "model.pt")
    time.sleep(0.05)  # Leaves time to be killed between the two files.
    torch.save({"optimizer": optimizer.state_dict(), "step": step + 1}, DIRECTORY / "optimizer.pt")
finish_torch(model)
