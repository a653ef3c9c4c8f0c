"""The schema of a job. The docstring under each field is that key's description in the manual."""

from os.path import expanduser
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    ValidationError,
    WrapValidator,
    model_validator,
)

from gtscale.config.data import DataConfig
from gtscale.config.fields import Count, Location, Section
from gtscale.config.objects import Objects
from gtscale.config.roles import Role
from gtscale.registry.layers import LAYERS
from gtscale.registry.metrics import METRICS, find_metric

if TYPE_CHECKING:
    LayerName = str
else:
    LayerName = Literal[tuple(LAYERS)]

MAX_LAYERS, MAX_HIDDEN, MAX_NEGATIVES = 2**12, 2**16, 2**16

ClassWeight = Literal["balanced"] | tuple[NonNegativeFloat, ...] | dict[str, NonNegativeFloat]
Threshold = Annotated[float, Field(gt=0, lt=1)] | Literal["f1", "macro_f1", "accuracy", "balanced_accuracy"]


def _expecting(forms: str) -> WrapValidator:
    """Name all `forms` of a union in its error, where pydantic would give one error for each."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"{value!r} is not valid; give {forms}") from None

    return WrapValidator(validate)


def _known_metric(name: str) -> str:
    if name != "auto" and find_metric(name) is None:
        raise ValueError(f"{name!r} is not a metric; give auto, {', '.join(METRICS)}, or hits@K as in hits@20")
    return name


class ModelConfig(Section):
    """The `model` section: the shape of the built-in model, or the name of your own class.

    Example:
        >>> from gtscale.config import ModelConfig
        >>> ModelConfig(conv="gat", hidden=64).heads
        8
    """

    conv: LayerName = "transformer"
    """The graph convolution in each block. `hgt` and `sehgnn` tell the [types](typed-models.md) of a graph apart."""
    kernel: Annotated[Literal["fused", "unfused"], Role.ADJUSTABLE] = "fused"
    """How attention runs. `unfused` runs it as three operators: SDDMM, edge softmax and SpMM."""
    block: Literal["residual", "plain"] = "residual"
    """The kind of block. `residual` is a pre-norm block with a feed-forward part. `plain` is the convolution alone,
    which for the transformer is `X' = X W + attention(X)`."""
    layers: Count = Field(default=3, ge=1, le=MAX_LAYERS)
    """The number of blocks."""
    hidden: Count = Field(default=128, ge=1, le=MAX_HIDDEN)
    """The width of each block. For layers with several heads, it must be a multiple of `model.heads`."""
    heads: Count = Field(default=8, ge=1, le=MAX_HIDDEN)
    """The number of attention heads of `transformer`, `gat`, `gatv2`, `hgt`, `sehgnn` and the global attention."""
    dropout: float = Field(default=0.2, ge=0, lt=1)
    """The dropout rate on the activations."""
    attention_dropout: float = Field(default=0.0, ge=0, lt=1)
    """The dropout rate on the attention weights of `transformer`, `gat`, `gatv2`, `hgt` and `sehgnn`."""
    global_attention: Literal["none", "linear", "tokens"] = "none"
    """Attention over all nodes, beside the convolution in each block. `linear` is kernelised attention, and `tokens`
    passes through learned global tokens."""
    norm: Literal["layer", "batch"] = "layer"
    """The kind of normalisation. `batch` takes its statistics over all nodes, in evaluation too."""
    label_input: float = Field(default=0.0, ge=0, lt=1)
    """The share of the training labels that each step gives to the model as input, and leaves out of the loss."""
    node_embedding: Count = Field(default=0, ge=0, le=MAX_HIDDEN)
    """The width of a learned vector for each node. Every rank holds all of them."""
    feature_hops: Count = Field(default=2, ge=0, le=6)
    """The length of the longest metapaths along which `sehgnn` averages features."""
    label_hops: Count = Field(default=2, ge=0, le=2)
    """The length of the longest metapaths along which `sehgnn` averages training labels. With 0 it reads no labels."""
    decoder: Literal["mlp", "dot"] = "mlp"
    """How a link job scores a pair of nodes from their embeddings: with a small MLP, or by their dot product."""
    link_width: Count = Field(default=64, ge=1, le=MAX_HIDDEN)
    """The width of the embedding that a link job's model gives each node, which is its `out_channels`, and of the MLP
    decoder."""
    class_: str | None = Field(default=None, alias="class", pattern=r"^[\w.]+:[\w.]+$")
    """Your own model, as `package.module:Class`. It takes the place of the built-in one."""
    args: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments for `model.class`."""
    check: Annotated[bool, Role.INCIDENTAL] = True
    """Whether to compare `model.class` on several ranks with one rank before training, and stop if they differ.
    Under `train.clusters`, one rank compares two orders of the nodes."""

    @property
    def has_heads(self) -> bool:
        """Whether the built-in model divides its width among `heads`."""
        return LAYERS[self.conv].attention == "multi-head" or self.global_attention != "none"

    @property
    def precomputes(self) -> bool:
        """Whether the model reads the graph only before training."""
        return self.class_ is None and LAYERS[self.conv].precomputes

    @property
    def built_in_options(self) -> dict[str, Any]:
        """The keys that the built-in model takes as arguments."""
        return self.model_dump(
            exclude={"class_", "args", "check", "decoder", "link_width", "feature_hops", "label_hops"}
        )

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.has_heads and self.hidden % self.heads:
            raise ValueError(f"hidden ({self.hidden}) must be a multiple of heads ({self.heads}); change one of them")
        return self


class TrainConfig(Section):
    """The `train` section: the optimiser, the length of the run, and what is recorded.

    Example:
        >>> from gtscale.config import TrainConfig
        >>> TrainConfig(epochs=50, schedule="cosine").lr
        0.003
    """

    model_config = ConfigDict(coerce_numbers_to_str=True)  # A class may be named by a number.

    epochs: Annotated[int, Role.DURATION] = Field(default=200, ge=1)
    """The number of epochs. Each is one step on the whole graph, unless `train.clusters` is set."""
    lr: float = Field(default=3e-3, gt=0)
    """AdamW's learning rate."""
    weight_decay: float = Field(default=0.01, ge=0)
    """AdamW's weight decay."""
    schedule: Literal["constant", "cosine"] = "constant"
    """Whether the learning rate stays constant after the warm-up, or falls along half a cosine."""
    warmup: int = Field(default=0, ge=0)
    """The number of epochs over which the learning rate rises linearly."""
    clip: float | None = Field(default=1.0, gt=0)
    """The largest gradient norm. `null` turns clipping off."""
    patience: Annotated[int | None, Role.ADJUSTABLE] = Field(default=None, ge=1)
    """The number of epochs without a better validation score after which the run stops. By default it never stops
    early."""
    edge_dropout: float = Field(default=0.0, ge=0, lt=1)
    """The share of the edges that each step leaves out."""
    seed: Annotated[int, Role.REPEAT] = Field(default=0, ge=0, lt=2**63)
    """The seed of the initial weights and of every dropout mask."""
    precision: Annotated[Literal["fp32", "tf32", "bf16"], Role.ADJUSTABLE] = "fp32"
    """The arithmetic. `tf32` stores fp32 and lets a GPU's matrix products use TensorFloat-32; on a CPU it is the same
    as `fp32`. `bf16` also stores activations in 16 bits."""
    device: Annotated[Literal["auto", "cpu", "cuda"], Role.ADJUSTABLE] = "auto"
    """The device to train on. `auto` takes a GPU if there is one."""
    eval_every: Annotated[int, Role.ADJUSTABLE] = Field(default=5, ge=1)
    """The number of epochs between evaluations."""
    checkpoint_every: Annotated[int, Role.INCIDENTAL] = Field(default=50, ge=1)
    """The number of epochs between checkpoints."""
    tensorboard: Annotated[bool, Role.INCIDENTAL] = False
    """Whether to log to `RUN/tensorboard` too. It needs the `tensorboard` extra."""
    mlflow: Annotated[bool, Role.INCIDENTAL] = False
    """Whether to log to MLflow too, at `MLFLOW_TRACKING_URI`. It needs the `mlflow` extra."""
    wandb: Annotated[bool, Role.INCIDENTAL] = False
    """Whether to log to Weights & Biases too. It needs the `wandb` extra."""
    trace: Annotated[bool, Role.INCIDENTAL] = False
    """Whether each rank writes a torch.profiler trace of three epochs to `RUN/trace`."""
    metric: Annotated[str, AfterValidator(_known_metric)] = "auto"
    """The validation score that chooses the best epoch, such as `macro_f1` or `hits@20`; see [Metrics](metrics.md).
    `auto` is accuracy for several classes, ROC-AUC for binary and multilabel tasks, RMSE for a regression, and MRR for
    links."""
    class_weight: Annotated[
        ClassWeight | None, _expecting("balanced, or weights of at least 0 as in [1, 5] or {yes: 5}")
    ] = None
    """Each class's weight in the loss: a list in the classes' order, a mapping from their names, or `balanced`, which
    gives every class the same total."""
    threshold: Annotated[
        Threshold, _expecting("a number between 0 and 1, or f1, macro_f1, accuracy or balanced_accuracy")
    ] = 0.5
    """The probability above which the positive class is predicted. With the name of a metric, a binary task takes the
    threshold that maximises that metric on the validation split."""
    positive_class: str | None = None
    """The class that a binary task looks for, which precision, recall, F1 and the threshold are about. By default it is
    the second in sorted order, such as `1` or `yes`."""
    init_from: Annotated[Location | None, Role.HOST_PATH, Role.ADJUSTABLE] = None
    """The folder of a run whose best weights this one starts from. A run that resumes does not read it."""
    link_share: float = Field(default=0.25, gt=0, lt=1)
    """The share of the training links that each step scores, and passes no messages over."""
    negatives: Count = Field(default=1, ge=1, le=MAX_NEGATIVES)
    """The number of negatives that a step draws for each link that it scores."""
    eval_negatives: Count = Field(default=100, ge=1, le=MAX_NEGATIVES)
    """The number of negatives that each validation and test link is ranked against, unless the data has its own."""
    clusters: Count | None = Field(default=None, ge=1)
    """The number of steps in an epoch, each on a [group of clusters](clusters.md). This is an approximation, which
    leaves out the edges between groups. By default an epoch is one exact step."""
    whole_graph_epochs: int = Field(default=0, ge=0)
    """Under `train.clusters`, how many of the last epochs are one exact step on the whole graph."""
    edge_priority: bool = False
    """Whether `train.edge_dropout` prefers the edges whose ends the model places in different classes."""

    @property
    def cluster_epochs(self) -> int:
        """How many of the first epochs take their steps on groups of clusters."""
        return max(0, self.epochs - self.whole_graph_epochs) if (self.clusters or 1) > 1 else 0

    @property
    def steps_in_an_epoch(self) -> int:
        """How many steps each of the `cluster_epochs` takes, or 1 if there are none."""
        return self.clusters if self.clusters and self.cluster_epochs else 1

    @property
    def prioritises_edges(self) -> bool:
        return self.edge_priority and self.edge_dropout > 0


class ParallelConfig(Section):
    """The `parallel` section: how the graph and the work are divided among the ranks.

    Example:
        >>> from gtscale.config import ParallelConfig
        >>> ParallelConfig(strategy="gp-halo").partition
        'balanced'
    """

    strategy: Annotated[Literal["auto", "single", "gp-ag", "gp-a2a", "gp-halo", "gp-2d"], Role.PLANNED] = "auto"
    """How attention is divided among the ranks. With `auto`, the planner chooses."""
    partition: Annotated[Literal["balanced", "equal", "locality", "metis", "clusters"], Role.PLANNED] = "balanced"
    """How the nodes are ordered and divided among the ranks. Unless you set it, `strategy: auto` may choose another
    than the default."""
    assignment: Annotated[Location | None, Role.HOST_PATH, Role.TRAINING_ONLY] = None
    """A file that gives each node's rank. It overrides `parallel.partition`."""
    head_groups: Annotated[int | None, Role.PLANNED, Role.TRAINING_ONLY] = Field(default=None, ge=1)
    """Under `gp-2d`, how many ranks share the heads of one node group. By default gtscale chooses."""
    send_inputs: Annotated[bool, Role.PLANNED] = False
    """Whether to send a layer's input in place of K and V, and project those on arrival."""
    wire: Annotated[Literal["exact", "bf16"], Role.TRAINING_ONLY] = "exact"
    """The precision of what travels between ranks. `bf16` rounds it, while sums stay in fp32."""
    recompute: Annotated[bool, Role.PLANNED] = False
    """Whether to compute activations again in the backward pass, which saves memory."""
    rebalance: bool = False
    """Whether the sizes of the shards follow each rank's measured throughput."""
    cpu_ranks: Annotated[int, Role.TRAINING_ONLY] = Field(default=0, ge=0)
    """How many ranks of each host use the CPU. They are the host's last ranks."""
    features: Annotated[Literal["device", "host"], Role.PLANNED] = "device"
    """Where the input features are kept: on the device, or in host memory."""
    feature_cache_gb: Annotated[float | None, Role.PLANNED] = Field(default=None, ge=0)
    """The size in GB of the device's cache for features in host memory. By default it is a quarter of the free
    memory."""
    cluster: Annotated[Annotated[str, AfterValidator(expanduser)] | None, Role.HOST_PATH, Role.TRAINING_ONLY] = None
    """A cluster profile, a data sheet or the name of a preset, for the planner."""
    timeout: Annotated[float, Role.INCIDENTAL] = Field(default=600.0, ge=3, le=1e6)
    """The seconds that an epoch may take, or a rank stay silent, before a job under torchrun ends."""


class Config(Section):
    """A whole job, as one YAML file describes it. Only `data` is required.

    Example:
        >>> from gtscale.config import Config
        >>> config = Config.model_validate({"data": {"name": "cora"}, "train": {"epochs": 50}})
        >>> config.train.epochs, config.model.conv
        (50, 'transformer')
    """

    data: DataConfig
    """The graph, and how to read it."""
    model: ModelConfig = ModelConfig()
    """The model to train."""
    train: TrainConfig = TrainConfig()
    """How to train it."""
    parallel: Annotated[ParallelConfig, Role.ADJUSTABLE] = ParallelConfig()
    """How to divide the work among the ranks."""
    output: Annotated[Location | None, Role.REPEAT] = None
    """The run folder. By default it is `runs/<graph>-<hash of the job>`."""
    objects: Objects = Objects()
    """The Python objects that `gtscale.fit` was given."""
