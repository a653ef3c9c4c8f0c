"""The set-up of a run: its data, folder, checkpoint and plan, which it hands to the training loop."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from gtscale.agp.workload import Workload
from gtscale.config import Config
from gtscale.config.unused import set_values, warnings_about
from gtscale.data import Dataset
from gtscale.data.unused_keys import unused_data_keys
from gtscale.errors import UserError
from gtscale.kernels.dispatch import backend_for
from gtscale.kernels.precision import precision_on, tf32_warnings
from gtscale.models.instantiate import ModelSizes, import_model
from gtscale.runs.checkpoint import Checkpoint, State
from gtscale.runs.folder import RunFolder, default_folder
from gtscale.runtime.allocator import allocator_warnings
from gtscale.runtime.job import Job
from gtscale.runtime.memory import PeakMemory
from gtscale.train import consistency, resume
from gtscale.train.agreement import checked_partition, require_agreement
from gtscale.train.batches import BatchSource, WholeGraph
from gtscale.train.callbacks import Observer, open_callbacks
from gtscale.train.cluster_batches import ClusterBatches
from gtscale.train.console import Console
from gtscale.train.edge_priority import check_priority
from gtscale.train.initial_weights import check_source, load_initial_weights
from gtscale.train.kernel_tuning import restore_tuning
from gtscale.train.loop import TrainingLoop
from gtscale.train.model_check import check_model
from gtscale.train.planning import Planned, check_activations, memory_advice, plan_job
from gtscale.train.preprocessing import preprocessing_of
from gtscale.train.race_rules import open_race
from gtscale.train.tasks import make_task
from gtscale.train.tasks.base import task_class
from gtscale.train.trainer import Trainer, checked_model_sizes, layers_in_chunks
from gtscale.train.unused_keys import untyped_notice, unused_in_training


def train(config: Config, job: Job, observer: Observer | None = None) -> dict[str, Any]:
    """Train from the run's last checkpoint, if it has one, and return its summary. Every rank must call it."""
    import_model(config)  # Like torch, the libraries that it imports belong to the baseline of memory.
    memory = PeakMemory(job.device)
    dataset = resume.load_graph(config, job)
    task_class(config, dataset).require_examples(dataset)
    has_default_folder = config.output is None
    output = config.output or default_folder(config, dataset.name)
    config = config.model_copy(update={"output": output})
    description = consistency.describe(config, dataset)
    require_agreement(job, description)

    with ExitStack() as stack:
        console = stack.enter_context(closing(Console(job.is_main)))
        with job.raising_together():
            folder = stack.enter_context(closing(RunFolder(output, console.warn))) if job.is_main else None
        start = resume.starting_point(config, description, folder, job)
        _warn_of_other_objects(description, start.state, output, console)
        starts_anew = job.is_main and has_default_folder and not start.state.epoch
        if starts_anew and (advice := resume.advice_on_earlier_run(output, description)):
            console.info(advice)
        if summary := resume.summary_if_finished(start.state, config):
            # Another patience has another default folder.
            change = "epochs" if start.state.epoch == config.train.epochs else f"patience and set output={output}"
            console.info(
                f"{output} already finished at epoch {start.state.epoch}: raise train.{change} to go on, "
                "or set output=FOLDER for a new run"
            )
            if folder is not None:
                folder.rewind(start)
        else:
            sizes = checked_model_sizes(config, dataset, trains_on=job.device)  # The probe builds the model too.
            loss, metric = config.objects.get("loss"), config.objects.get("metric")
            task = make_task(config, dataset, job.device, loss, metric)
            task.check_labels()
            check_priority(config, dataset, task)
            Workload.of(config, dataset).check_cluster_steps()
            init_from = None if start.state.epoch else config.train.init_from
            if init_from is not None:
                check_source(init_from, job)
            planned = _plan_launch(config, dataset, description, start.state, job, console)
            memory.restart()
            with _explaining_out_of_memory(planned.config, start.state, dataset, job), _noting_sizes(config, sizes):
                partition = checked_partition(planned.config, dataset, job)
                trainer = Trainer(planned.config, dataset, job, partition)
                del partition  # The trainer may change to another.
                if init_from is not None:
                    load_initial_weights(trainer, init_from, console)
                start.state.job = description
                _restore(start, trainer, folder, config)
                loop = TrainingLoop(trainer, start, folder, console, memory)
                start.tensors.clear()
                for warning in trainer.task.warnings("val") + trainer.task.warnings("test"):
                    console.warn(warning)
                observers = [] if observer is None else [stack.enter_context(observer())]
                with open_callbacks(config, job, folder, start.state.epoch) as callbacks:
                    loop.run(_batch_source(trainer, console), [*callbacks, *observers])
                summary = loop.finish(planned.predicted)
        console.summary(summary, output)
    job.loop_state.epoch = None
    return summary.model_dump()


def _plan_launch(
    config: Config, dataset: Dataset, description: consistency.Description, state: State, job: Job, console: Console
) -> Planned:
    """Settle the layout of the ranks, say what will run, and refuse a job that cannot run that way."""
    resume.forget_outdated_race(description, state)
    earlier = resume.with_earlier_layout(config, description, state, job)
    planned = plan_job(earlier or config, dataset, job)
    if earlier is None:
        state.race = open_race(planned.candidates, config, dataset.num_edges / job.world_size, state.epoch)
    _print_plan(planned, dataset, job, console)
    check_activations(planned, job)
    _print_unused_keys(config, planned.config, dataset, job, console)
    _print_resumption(state, description, console)
    restore_tuning(state, job)
    check_model(planned.config, dataset, job, console)
    return planned


def _batch_source(trainer: Trainer, console: Console) -> BatchSource:
    if not trainer.config.train.cluster_epochs:
        return WholeGraph()
    source = ClusterBatches(trainer)
    console.info(source.notice())
    return source


def _restore(start: Checkpoint, trainer: Trainer, folder: RunFolder | None, config: Config) -> None:
    """Load `start` into the trainer, make its state that of this launch, and only then rewind the folder to it."""
    state = start.state
    if state.epoch:
        trainer.load(start.tensors)
    state.ranks, state.summary, state.diagnostics = trainer.job.world_size, None, None
    state.layout = trainer.config.parallel.model_dump(mode="json")
    if folder is not None:
        folder.rewind(start)
        if not state.epoch:  # An empty checkpoint says which job the folder belongs to.
            folder.save_checkpoint(Checkpoint(state, {}))
        folder.save_config(config)
        if (transforms := trainer.dataset.transforms) is not None:
            folder.save_preprocessing(preprocessing_of(config, trainer.dataset, transforms))


def _print_plan(planned: Planned, dataset: Dataset, job: Job, console: Console) -> None:
    config, backend = planned.config, backend_for(job.device, torch.float32)
    kernels = " ".join(filter(None, [backend.name, getattr(backend, "variant", None)]))
    precision = precision_on(job.device, config.train.precision)
    chunked = layers_in_chunks(config, dataset)
    console.info(
        f"graph {dataset.name} ({dataset.num_nodes:,} nodes, {dataset.num_edges:,} edges) | "
        f"strategy {config.parallel.strategy} on {job.world_size} {'ranks' if job.world_size > 1 else 'rank'} | "
        f"device {job.device.type} | backend {kernels}, {config.model.kernel}, {precision}"
        + (f" | {chunked}" if chunked else "")
    )
    for note in filter(None, [untyped_notice(config, dataset), *planned.notes]):
        console.info(note)
    if dataset.transforms is None:  # Recovering them takes as long as preparing the graph, so it waits until needed.
        console.info("an earlier gtscale prepared this graph, so keep its files: the first --new-graph will need them")
    for warning in planned.warnings + dataset.warnings + _speed_warnings(config, dataset, job):
        console.warn(warning)


def _speed_warnings(config: Config, dataset: Dataset, job: Job) -> list[str]:
    found = tf32_warnings(job.device, config.train.precision)
    if job.device.type == "cpu":
        found += allocator_warnings(4 * config.model.hidden * dataset.num_nodes // job.world_size)
    on_cpu_in_bf16 = job.device.type == "cpu" and config.train.precision == "bf16"
    if on_cpu_in_bf16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        found.append("this CPU has no bf16 instructions, so bf16 is many times slower: add train.precision=fp32")
    return found


def _print_unused_keys(asked: Config, planned: Config, dataset: Dataset, job: Job, console: Console) -> None:
    reasons = unused_in_training(asked, planned, dataset, job)
    for warning in unused_data_keys(asked.data, dataset) + warnings_about(reasons, set_values(asked)):
        console.warn(warning)


def _warn_of_other_objects(description: consistency.Description, state: State, output: Path, console: Console) -> None:
    changed = consistency.differences(description, state.job) if state.epoch else {}
    if edited := changed.get("objects.digests"):
        console.warn(f"{edited} as when {output} was trained: set output=FOLDER for a new run")
    if "objects.weights" in changed:
        console.warn(
            f"{output} began with other weights than this model has, so the model now gets that run's: "
            "set train.seed or output=FOLDER for a new run"
        )


def _print_resumption(state: State, description: consistency.Description, console: Console) -> None:
    if not state.epoch:
        return
    changed = consistency.differences(description, state.job)
    console.info("; ".join([f"resuming after epoch {state.epoch}", *changed.values()]))
    if "train.init_from" in changed and description["train.init_from"]:
        console.warn("a run that resumes keeps its own weights: to start from train.init_from, set output=FOLDER")
    if "train.epochs" in changed and description["train.schedule"] == "cosine":
        console.warn("the cosine schedule now spans the new train.epochs, so the learning rate jumps")


@contextmanager
def _noting_sizes(config: Config, sizes: ModelSizes) -> Iterator[None]:
    """Add the graph's sizes to an error about shapes in the user's model, since few can count a table's features."""
    try:
        yield
    except RuntimeError as error:
        if config.model.class_ is not None and "shape" in str(error):
            error.add_note(
                f"This graph needs a model with in_channels={sizes.in_channels}, out_channels={sizes.out_channels}, "
                f"edge_dim={sizes.edge_dim}."
            )
        raise


@contextmanager
def _explaining_out_of_memory(config: Config, state: State, dataset: Dataset, job: Job) -> Iterator[None]:
    """Turn a failed allocation into a `UserError` with the planner's advice."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator raises a plain RuntimeError.
        on_host = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
        if not on_host and not isinstance(error, torch.OutOfMemoryError):
            raise
        when = "during set-up" if job.loop_state.epoch is None else f"in epoch {job.loop_state.epoch}"
        if state.race is not None and state.race.on_trial is not None:
            advice = f"The run was trying {state.race.on_trial}. Give the same command again, which leaves that out."
        else:
            advice = memory_advice(config if state.race is None else resume.in_layout(config, state), dataset, job)
        raise UserError(
            f"Rank {job.rank} ran out of {'host' if on_host else 'GPU'} memory {when}. {advice} "
            f"With output={config.output}, the run goes on from its last checkpoint."
        ) from error
