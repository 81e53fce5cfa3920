from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from common import DIRECTORY, STEPS, finish_torch, torch_model, torch_step


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


project = ProjectConfiguration(str(DIRECTORY), automatic_checkpoint_naming=True, total_limit=2)
accelerator = Accelerator(cpu=True, project_config=project)
model, optimizer = accelerator.prepare(*torch_model())
progress = Progress()
accelerator.register_for_checkpointing(progress)
if any(DIRECTORY.glob("checkpoints/*")):
    accelerator.load_state()
    project.iteration = progress.step
while progress.step < STEPS:
    torch_step(model, optimizer, progress.step)
    progress.step += 1
    accelerator.save_state()
finish_torch(model)
