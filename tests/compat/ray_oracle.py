"""Runs in Ray's environment: both writers write, both readers read, and the results are pickled.

Ray is slow to import, so one process does it all.
"""

import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
from ray.rllib import offline
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

work, recordings = Path(sys.argv[1]), sys.argv[2:]
sys.path += pickle.loads((work / "path").read_bytes())  # Last, so that Ray keeps its own packages.

from piton.compat import rllib  # noqa: E402


def to_ray(batch):
    if "policy_batches" in batch:
        policies = {name: to_ray(columns) for name, columns in batch["policy_batches"].items()}
        return MultiAgentBatch(policies, batch["count"])
    return SampleBatch(batch)


def plain(batch):
    if isinstance(batch, MultiAgentBatch):
        policies = {name: plain(columns) for name, columns in batch.policy_batches.items()}
        return {"count": batch.count, "policy_batches": policies}
    assert isinstance(batch, SampleBatch)
    return dict(batch)


def read(module, path):
    return [plain(batch) for batch in module.JsonReader(str(path)).read_all_files()]


def normalised(module):
    policy = SimpleNamespace(
        action_space_struct=gymnasium.spaces.Box(0, 10, (1,)), view_requirements={}, config={}
    )
    worker = SimpleNamespace(policy_map={"default_policy": policy}, worker_index=0, num_workers=0)
    config = {"normalize_actions": True, "actions_in_input_normalized": False}
    context = offline.IOContext(config=config | {"train_batch_size": 2}, worker=worker)
    return plain(module.JsonReader(str(work / "actions"), context).next())


modules = {"ray": offline, "piton": rllib}
for name, module in modules.items():
    for folder, packed in (("packed", ["obs", "new_obs"]), ("plain", [])):
        writer = module.JsonWriter(str(work / name / folder), compress_columns=packed)
        for batch in pickle.loads((work / "batches").read_bytes()):
            writer.write(to_ray(batch))
rllib.JsonWriter(str(work / "actions")).write({"actions": np.array([[10.0]])})

paths = [work / "ray/packed", work / "piton/packed", work / "without-ray", *recordings]
results = {
    name: {str(path): read(module, path) for path in paths} | {"normalised": normalised(module)}
    for name, module in modules.items()
}
(work / "results").write_bytes(pickle.dumps(results))
