import jax
import numpy as np
import orbax.checkpoint as ocp
from common import DIRECTORY, STEPS, batch, begin_step, finish


@jax.jit
def update(state, inputs, targets):
    slope = jax.grad(lambda w: ((inputs @ w - targets) ** 2).mean())(state["weights"])
    momentum = 0.9 * state["momentum"] + slope
    return {"weights": state["weights"] - 0.1 * momentum, "momentum": momentum}


state = {name: jax.numpy.zeros((16, 4096)) for name in ("weights", "momentum")}
options = ocp.CheckpointManagerOptions(max_to_keep=2)
with ocp.CheckpointManager(DIRECTORY, options=options) as manager:
    if start := manager.latest_step() or 0:
        state = manager.restore(start, args=ocp.args.StandardRestore(state))
    for step in range(start, STEPS):
        begin_step(step)
        state = update(state, *batch(step))
        manager.save(step + 1, args=ocp.args.StandardSave(state))
finish([np.asarray(state["weights"])])
