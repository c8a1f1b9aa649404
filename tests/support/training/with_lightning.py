"""A Lightning job that keeps last.ckpt and its two best, and saves after each epoch."""

import os
import sys

import lightning
import reporting
import small_model
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger


class Module(lightning.LightningModule):
    """The small model, as Lightning wants it."""

    def __init__(self):
        super().__init__()
        self.model, self.optimizer = small_model.build()

    def training_step(self, batch):
        reporting.step(self.global_step + 1)
        loss = small_model.loss_on(self.model, batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return self.optimizer


class ReportedCheckpoint(ModelCheckpoint):
    """Says when it saves. A save is two files: the one among the best, and then last.ckpt."""

    def on_train_epoch_end(self, trainer, module):
        reporting.saving(trainer.global_step)
        super().on_train_epoch_end(trainer, module)
        reporting.saved(trainer.global_step)


def main(folder, steps):
    module = Module()
    rows = torch.randn(512 * reporting.SAVE_EVERY, small_model.WIDTH)
    checkpoints = ReportedCheckpoint(
        os.path.join(folder, "checkpoints"), monitor="loss", save_top_k=2, save_last=True
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=steps // reporting.SAVE_EVERY,
        callbacks=[checkpoints],
        logger=CSVLogger(folder, flush_logs_every_n_steps=1),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(rows, batch_size=512), ckpt_path="last")
    small_model.report_weights(module)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
