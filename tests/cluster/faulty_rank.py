"""The `gtscale` command, with a rank 1 that raises or hangs in epoch 3, as FAULT says."""

import os
import time

from gtscale.cli.main import main
from gtscale.train.trainer import Trainer

step = Trainer.step


def faulty_step(self, epoch):
    if (self.job.rank, epoch) == (1, 3):
        if os.environ["FAULT"] == "raise":
            raise ZeroDivisionError("on purpose")
        time.sleep(600)
    return step(self, epoch)


Trainer.step = faulty_step
main()
