"""The `gtscale` command, with the fault that FAULT names in epoch 3."""

import os
import signal
import time

from gtscale.cli.main import main
from gtscale.train.run_folder import RunFolder
from gtscale.train.trainer import Trainer

FAULT = os.environ["FAULT"]
step, save_checkpoint = Trainer.step, RunFolder.save_checkpoint


def faulty_step(self, epoch):
    if (self.job.rank, epoch) == (1, 3):
        if FAULT == "raise":
            raise ZeroDivisionError("on purpose")
        if FAULT == "hang":
            time.sleep(600)
        if FAULT == "signal before a slow save":
            time.sleep(1)
            signal.raise_signal(signal.SIGTERM)
    return step(self, epoch)


def slow_save(self, checkpoint):
    time.sleep(2 if checkpoint.state.epoch == 3 else 0)
    save_checkpoint(self, checkpoint)


Trainer.step, RunFolder.save_checkpoint = faulty_step, slow_save
main()
