"""The rules of a race between layouts: which enter, which leads, and whose turn is next.

A machine's speed drifts, so one stretch of steps says little. The entrants therefore take short turns, in rounds, and
are compared over the same rounds. The rules are functions of what a checkpoint holds, so all ranks decide alike, and a
resumed race goes on where it stopped.
"""

import math
from collections.abc import Sequence
from statistics import fmean, geometric_mean, median, pstdev

from gtscale.config import Config
from gtscale.runs.checkpoint import Entrant, RaceState

CLOSE = 1.25  # A candidate enters if its predicted step is at most this many times the best one.
TURN = 3  # timed steps, whose median is the turn's time; after a switch, an untimed one comes first
MOST_ROUNDS = 8
CHANCE = 0.1  # By this share two turns of one layout may differ, however steady the machine has seemed.
DEVIATIONS = 3  # So many standard deviations of the turns so far may be chance too.
RACE_SHARE = 0.5  # of the run's epochs, that the race may take
SWITCH_SHARE = 0.05  # of the run's time, that the switches may take
NEGLIGIBLE_SECONDS = 2.0  # The switches may always take this long.
_SWITCH_SECONDS = 1e-7  # for each of a rank's edges, to cut and transpose a shard, until a switch has been timed


def open_race(candidates: Sequence[Entrant], config: Config, edges_each: float, epochs_done: int) -> RaceState | None:
    """Return a race of the planner's choice, which comes first, and as many close rivals as the run can repay."""
    if not candidates:
        return None
    chosen, *others = candidates
    epochs = _last_epoch(config) - epochs_done
    allowed = _allowed_seconds(config, epochs, chosen.predicted_seconds)
    entrants = [chosen]
    for rival in sorted(others, key=lambda other: other.predicted_seconds):
        size = len(entrants) + 1  # Each rival takes a switch, and so does the return to the winner.
        has_two_rounds = 1 + 2 * _epochs_in_a_round(size) <= RACE_SHARE * epochs
        repays_switches = size * _SWITCH_SECONDS * edges_each <= allowed
        if has_two_rounds and repays_switches and rival.predicted_seconds <= CLOSE * chosen.predicted_seconds:
            entrants.append(rival)
    return RaceState(entrants=entrants, first_epoch=epochs_done + 1) if len(entrants) > 1 else None


def leader(race: RaceState) -> Entrant:
    """Return the fastest entrant over the complete rounds, or the planner's choice if there is none yet."""
    contenders, rounds = _contenders(race)
    return _fastest(contenders, rounds) if rounds else contenders[0]


def next_entrant(race: RaceState, current: Entrant, config: Config, epoch: int) -> Entrant | None:
    """Return the entrant that takes the step after `epoch`, or None if the race is decided."""
    contenders, rounds = _contenders(race)
    if len(contenders) == 1:
        return None
    waiting = [entrant for entrant in contenders if len(entrant.seconds) < (rounds + 1) * TURN]
    is_between_rounds = rounds and all(len(entrant.seconds) == rounds * TURN for entrant in contenders)
    if is_between_rounds and not _has_room_for_a_round(race, config, epoch):
        return None
    if current in waiting:
        return current
    # Every other round goes backwards. That saves a switch, and a steady drift then favours no entrant.
    return waiting[-1] if rounds % 2 else waiting[0]


def step_seconds(entrant: Entrant, rounds: int | None = None) -> float:
    """Return the geometric mean of the entrant's turns, or of those in the first `rounds` rounds."""
    return geometric_mean(_turns(entrant)[:rounds])


def _turns(entrant: Entrant) -> list[float]:
    return [median(entrant.seconds[start : start + TURN]) for start in range(0, len(entrant.seconds), TURN)]


def _fastest(entrants: list[Entrant], rounds: int) -> Entrant:
    return min(entrants, key=lambda entrant: step_seconds(entrant, rounds))


def _contenders(race: RaceState) -> tuple[list[Entrant], int]:
    """Return the entrants that are neither withdrawn nor beaten, and the number of rounds that all have completed."""
    contenders, rounds = [entrant for entrant in race.entrants if entrant.withdrawn is None], 0
    while len(contenders) > 1 and all(len(entrant.seconds) >= (rounds + 1) * TURN for entrant in contenders):
        rounds += 1
        best = _fastest(contenders, rounds)
        contenders = [entrant for entrant in contenders if not _is_beaten(entrant, best, rounds)]
    return contenders, rounds


def _is_beaten(entrant: Entrant, best: Entrant, rounds: int) -> bool:
    """Tell whether the entrant has lost to `best` by more than chance. A single round may have met a slow spell."""
    if rounds < 2:
        return False
    logs = [[math.log(turn) for turn in _turns(one)[:rounds]] for one in (entrant, best)]
    losses = [own - other for own, other in zip(*logs, strict=True)]
    chance = CHANCE + DEVIATIONS * fmean(map(pstdev, logs))
    return min(losses) > 0 and fmean(losses) > chance / math.sqrt(rounds)


def _has_room_for_a_round(race: RaceState, config: Config, epoch: int) -> bool:
    """Tell whether the run has the epochs for one more round, and the time for its switches and for a last one."""
    contenders, rounds = _contenders(race)
    most_rounds = 2 if config.parallel.rebalance else MOST_ROUNDS  # The shards are not balanced until the race ends.
    epochs, raced = _last_epoch(config) - race.first_epoch + 1, epoch - race.first_epoch + 1
    switching = sum(race.switch_seconds) + len(contenders) * median(race.switch_seconds or [0])
    return (
        rounds < most_rounds
        and raced + _epochs_in_a_round(len(contenders)) <= RACE_SHARE * epochs
        and switching <= _allowed_seconds(config, epochs, step_seconds(leader(race)))
    )


def _epochs_in_a_round(entrants: int) -> int:
    """Count the timed steps, and the untimed one after each switch. The first turn needs no switch."""
    return entrants * TURN + entrants - 1


def _last_epoch(config: Config) -> int:
    """Return the last epoch whose steps are like the first's. Steps on clusters cannot be compared with exact ones."""
    return config.train.cluster_epochs or config.train.epochs


def _allowed_seconds(config: Config, epochs: int, seconds: float) -> float:
    return max(SWITCH_SHARE * epochs * config.train.steps_in_an_epoch * seconds, NEGLIGIBLE_SECONDS)
