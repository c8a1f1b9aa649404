"""A job on accelerate's `save_state`, which numbers its checkpoints and keeps two."""

import glob
import sys

import reporting
import small_model
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration


class Progress:
    """The steps that are done, which accelerate saves with the rest."""

    done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def main(folder, steps):
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=2)
    accelerator = Accelerator(cpu=True, project_config=project)
    model, optimizer = accelerator.prepare(*small_model.build())
    progress = Progress()
    accelerator.register_for_checkpointing(progress)
    if glob.glob("checkpoints/checkpoint_*", root_dir=folder):
        accelerator.load_state()
        project.iteration = progress.done // reporting.SAVE_EVERY

    for step in range(progress.done + 1, steps + 1):
        reporting.step(step)
        small_model.train_one_step(model, optimizer)
        progress.done = step
        if step % reporting.SAVE_EVERY == 0:
            reporting.saving(step)
            accelerator.save_state()
            reporting.saved(step)
    small_model.report_weights(model)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
