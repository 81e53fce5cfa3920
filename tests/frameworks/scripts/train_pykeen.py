import progress
from pykeen.pipeline import pipeline
from pykeen.training.callbacks import TrainingCallback


class Report(TrainingCallback):
    def post_epoch(self, epoch, epoch_loss, **_):
        progress.begin(epoch - 1)  # Its checkpoint is still to come.


saving = {"checkpoint_directory": "out", "checkpoint_name": "run.pt", "checkpoint_frequency": 0}
result = pipeline(
    dataset="nations",
    model="TransE",
    epochs=progress.EPOCHS,
    random_seed=0,
    use_tqdm=False,
    training_kwargs={"batch_size": 1024, "callbacks": [Report()], **saving},
    evaluation_kwargs={"batch_size": 64},
)
result.save_to_directory("out/result")
