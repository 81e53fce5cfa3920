"""The environment's state is in no checkpoint, so only the step and the buffer are checked."""

import numpy as np
from common import DIRECTORY, STEPS, begin_step, finish
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env

EVERY = 10


class Report(BaseCallback):
    def _on_step(self):
        if self.num_timesteps % EVERY == 1:
            begin_step(self.num_timesteps // EVERY)
        return True


environment = make_vec_env("CartPole-v1")
saved = max((int(path.name.split("_")[1]) for path in DIRECTORY.glob("*.zip")), default=0)
if saved:
    model = DQN.load(DIRECTORY / f"dqn_{saved}_steps.zip", environment)
    model.load_replay_buffer(DIRECTORY / f"dqn_replay_buffer_{saved}_steps.pkl")
    assert model.num_timesteps == saved
    assert model.replay_buffer.size() > 0
else:
    model = DQN("MlpPolicy", environment, buffer_size=10_000, train_freq=1, seed=0)
saver = CheckpointCallback(EVERY, str(DIRECTORY), "dqn", save_replay_buffer=True)
model.learn(STEPS * EVERY - saved, [saver, Report()], reset_num_timesteps=False)
finish([np.array(model.num_timesteps)])
