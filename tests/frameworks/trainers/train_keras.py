"""With the argument `backup` it resumes by BackupAndRestore, and else from the newest file."""

import sys

import keras
from common import DIRECTORY, STEPS, batch, begin_step, finish

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [keras.Input((16,)), keras.layers.Dense(512, "tanh"), keras.layers.Dense(1)]
)
model.compile("adam", "mse")
model.optimizer.build(model.trainable_variables)
start = 0
if "backup" in sys.argv:
    saver = keras.callbacks.BackupAndRestore(str(DIRECTORY / "backup"))
else:
    saver = keras.callbacks.ModelCheckpoint(str(DIRECTORY / "epoch_{epoch:03d}.keras"))
    if saved := sorted(DIRECTORY.glob("*.keras")):
        model, start = keras.models.load_model(saved[-1]), int(saved[-1].stem[-3:])
report = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: begin_step(epoch))
model.fit(
    *batch(0),
    epochs=STEPS,
    initial_epoch=start,
    shuffle=False,
    callbacks=[saver, report],
    verbose=0,
)
finish(model.get_weights())
