import tensorflow as tf
from common import DIRECTORY, STEPS, batch, begin_step, finish

tf.random.set_seed(0)
weights = [tf.Variable(tf.random.normal(shape) / 20) for shape in [(16, 4096), (4096, 1)]]
momenta = [tf.Variable(tf.zeros_like(weight)) for weight in weights]
step = tf.Variable(0)
checkpoint = tf.train.Checkpoint(step=step, weights=weights, momenta=momenta)
manager = tf.train.CheckpointManager(checkpoint, str(DIRECTORY), max_to_keep=2)
manager.restore_or_initialize()
while step < STEPS:
    begin_step(step)
    inputs, targets = batch(int(step))
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((tf.tanh(inputs @ weights[0]) @ weights[1] - targets) ** 2)
    for weight, momentum, slope in zip(weights, momenta, tape.gradient(loss, weights), strict=True):
        momentum.assign(0.9 * momentum + slope)
        weight.assign_sub(1e-4 * momentum)
    step.assign_add(1)
    manager.save()
assert len(list(DIRECTORY.glob("*.index"))) <= 2, "the manager did not rotate what was restored"
finish(weight.numpy() for weight in weights)
