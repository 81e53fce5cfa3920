"""A loop in mixed precision, with MLflow, offline W&B and TensorBoard beside its weights."""

from pathlib import Path

import mlflow
import progress
import torch
import wandb
from torch.utils.tensorboard import SummaryWriter

out, model = Path("out"), progress.network()
# The scale begins too high, so that gradients overflow, as they do in any run with float16.
optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", 2.0**20)
state = {"epoch": 0, "run": None}
if (out / "model.pt").exists():
    state = torch.load(out / "optimizer.pt")
    model.load_state_dict(torch.load(out / "model.pt"))
    optimizer.load_state_dict(state["optimizer"])
    scaler.load_state_dict(state["scaler"])
mlflow.set_tracking_uri(out.absolute().joinpath("mlruns").as_uri())
mlflow.set_experiment("toy")
with mlflow.start_run(state["run"]) as run, wandb.init(dir=out), SummaryWriter("out/tb") as board:
    for epoch in range(state["epoch"], progress.EPOCHS):
        progress.begin(epoch)
        for inputs, labels in progress.loader():
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        mlflow.log_metric("score", progress.score(epoch), step=epoch)
        wandb.log({"score": progress.score(epoch)})
        board.add_scalar("val/score", progress.score(epoch), epoch)
        state = {"optimizer": optimizer.state_dict(), "scaler": scaler.state_dict()}
        torch.save(model.state_dict(), out / "model.pt")
        torch.save(state | {"epoch": epoch + 1, "run": run.info.run_id}, out / "optimizer.pt")
        if epoch <= progress.BEST:
            torch.save(model.state_dict(), out / "best.pt")
history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "score")
assert {each.step for each in history} == set(range(progress.EPOCHS))
