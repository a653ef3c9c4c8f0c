"""The run's check of its plan: layouts that were predicted to be about as fast take turns, and the fastest stays."""

import time
from collections.abc import Callable

from gtscale.nn.dropout import set_step
from gtscale.runs.checkpoint import Entrant, State
from gtscale.runs.records import EpochRecord, RacedLayout, RaceResult
from gtscale.train.agreement import checked_partition
from gtscale.train.callbacks import TRACED_EPOCHS, WARM_UP_EPOCHS
from gtscale.train.console import Console
from gtscale.train.model_state import equal_up_to_rounding, held_tensors, output_sums
from gtscale.train.race_rules import leader, next_entrant, step_seconds
from gtscale.train.trainer import Trainer
from gtscale.units import time_text

MEMORY_MARGIN = 1.1  # A rival may take this many times the memory that is expected of it.


class Race:
    """Runs the race in `state.race`, by changing the trainer's layout between ordinary epochs.

    Every rank must make the same calls. All see the same timings, so all decide alike.

    A rank that fails in the middle of a step cannot tell the others, so a rival that runs out of memory ends the job.
    Therefore a checkpoint names each rival before its first steps, and a run that resumes from it leaves that one out.
    """

    def __init__(self, trainer: Trainer, state: State, console: Console, save_checkpoint: Callable[[], None]) -> None:
        assert state.race is not None
        self._trainer, self._state, self._race = trainer, state, state.race
        self._console, self._save_checkpoint = console, save_checkpoint
        # A layout's first step builds its transposes, and the profiler slows the steps that it records.
        self._untimed = 1 + (WARM_UP_EPOCHS + TRACED_EPOCHS if trainer.config.train.trace else 0)
        self._since_switch: list[float] | None = None  # the seconds of each step since this attempt's last switch
        self._peak_bytes = 0
        set_step(trainer.model, 0)  # The keys that this gives the model are the same under any layout.
        self._first_holdings = held_tensors(trainer.model)

    @property
    def is_running(self) -> bool:
        return self._race.last_epoch is None

    @property
    def current(self) -> Entrant:
        """The entrant whose layout the trainer holds."""
        strategy = self._trainer.config.parallel.strategy
        return next(entrant for entrant in self._race.entrants if entrant.strategy == strategy)

    def start(self) -> None:
        """Say what is raced, and withdraw the rival in whose first steps an earlier attempt ended."""
        race = self._race
        if not self.is_running:
            self._console.info(f"keeping {self.current.name}, which won the race that ended in epoch {race.last_epoch}")
            return
        for entrant in race.entrants:
            if entrant.strategy == race.on_trial:
                self._withdraw(entrant, "the last attempt ended in its first steps")
        race.on_trial = None
        running = (entrant for entrant in race.entrants if entrant.withdrawn is None)
        names = ", ".join(f"{entrant.name} {time_text(entrant.predicted_seconds)}" for entrant in running)
        self._console.info(f"racing the layouts that are predicted to be close: {names}")

    def observe(self, record: EpochRecord) -> None:
        """Note the time of an epoch's step."""
        self._peak_bytes = record.peak_memory_bytes
        if self._untimed:
            self._untimed -= 1
        else:
            self.current.seconds.append(record.step_seconds)
        if (steps := self._since_switch) is not None:
            steps.append(record.step_seconds)
            if len(steps) == 2:  # What the first took beyond the second belongs to the switch.
                self._race.switch_seconds[-1] += max(0.0, steps[0] - steps[1])

    def advance(self) -> bool:
        """Prepare the layout for the next epoch, and return whether it is another one."""
        if self._untimed:
            return False
        race, current, config, epoch = self._race, self.current, self._trainer.config, self._state.epoch
        if race.on_trial is not None and current.seconds:
            self._trainer.evaluate()  # An evaluation must fit too, before the run may resume in this layout.
            self.end_trial()
            self._save()
        following = next_entrant(race, current, config, epoch)
        if following is not current:
            self._withdraw_unsafe_rivals()
            following = next_entrant(race, current, config, epoch)
        if following is current:
            return False

        if following is None:
            race.last_epoch, following = epoch, leader(race)
            self._state.layout |= following.settings
            self._console.info(self._outcome(following))
            self._save()
        elif following.seconds:
            self._state.layout |= following.settings
        else:
            race.on_trial = following.strategy
            self._console.info(f"trying {following.name}")
            self._save()
            self._try(following)
            return True
        if following is not current:
            self._switch(following)
        return following is not current

    def end_trial(self) -> None:
        """Record that the current layout works, so that the run may resume in it."""
        self._race.on_trial = None
        self._state.layout |= self.current.settings

    def result(self) -> RaceResult:
        candidates = [
            RacedLayout(
                strategy=entrant.strategy,
                overrides=entrant.predicted["overrides"],
                predicted_step_seconds=entrant.predicted_seconds,
                measured_step_seconds=step_seconds(entrant) if entrant.seconds else None,
                timed_steps=len(entrant.seconds),
                withdrawn=entrant.withdrawn,
            )
            for entrant in self._race.entrants
        ]
        return RaceResult(kept=self.current.strategy, last_epoch=self._race.last_epoch, candidates=candidates)

    def _save(self) -> None:
        self._save_checkpoint()
        self._trainer.job.barrier()  # Otherwise the next step's time would include the first rank's writing.

    def _try(self, rival: Entrant) -> None:
        """Switch to a rival for the first time, and back if the user's model then computes something else."""
        trainer, current = self._trainer, self.current
        before = None if trainer.config.model.class_ is None else output_sums(trainer)
        self._switch(rival)
        if before is None or equal_up_to_rounding(before, output_sums(trainer), trainer.config):
            return
        for entrant in self._race.entrants:
            if entrant is not current and entrant.withdrawn is None:
                self._withdraw(entrant, f"the model's outputs changed under {rival.strategy}, as if it kept some rows")
        self._switch(current)
        self._race.on_trial = None

    def _switch(self, entrant: Entrant) -> None:
        trainer, job, started = self._trainer, self._trainer.job, time.perf_counter()
        job.loop_state.epoch = None  # This is set-up, which has no deadline.
        parallel = trainer.config.parallel.model_copy(update=entrant.settings)
        config = trainer.config.model_copy(update={"parallel": parallel})
        trainer.reshard(config, checked_partition(config, trainer.dataset, job))
        self._race.switch_seconds.append(max(job.all_gather(time.perf_counter() - started)[0]))
        self._untimed, self._since_switch = 1, []

    def _withdraw_unsafe_rivals(self) -> None:
        """Withdraw the rivals that the model could not follow, or that the measured memory leaves no room for."""
        trainer, current = self._trainer, self.current
        gained = sorted(name for name, _ in held_tensors(trainer.model) - self._first_holdings)
        kept = next((names[0] for names in trainer.job.all_gather_json(gained) if names), None)
        tried = [current, *(entrant for entrant in self._race.entrants if entrant.seconds)]
        predicted_bytes = max(entrant.predicted_bytes for entrant in tried)
        for rival in self._race.entrants:
            if rival is current or rival.withdrawn is not None:
                continue
            growth = MEMORY_MARGIN * rival.predicted_bytes / predicted_bytes
            if kept is not None:
                self._withdraw(rival, f"the model keeps {kept} between steps, which may belong to this shard")
            elif not rival.seconds and growth > 1 and growth * self._peak_bytes > rival.capacity:
                self._withdraw(rival, "by the memory that the run has taken so far, it may not fit")

    def _withdraw(self, entrant: Entrant, reason: str) -> None:
        entrant.withdrawn = reason
        self._console.warn(f"{entrant.name} is left out of the race: {reason}")

    def _outcome(self, winner: Entrant) -> str:
        times = (
            f"{entrant.strategy} {time_text(step_seconds(entrant))} ({len(entrant.seconds)} steps)"
            if entrant.seconds
            else f"{entrant.strategy} not timed"
            for entrant in self._race.entrants
        )
        return f"keeping {winner.name} after the race, in which a step took: {', '.join(times)}"
