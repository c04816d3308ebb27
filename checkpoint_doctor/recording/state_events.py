"""The events that show whether one run continues another: inventories of training state, saves and updates."""

from dataclasses import dataclass, field

from .events import OPTIONAL, Event, Place

# When an inventory is taken: as training begins, as a checkpoint is written, after a line of a resume changed
# something, as a forward pass begins, before the first update of a stretch, and after an uncaught exception.
START, SAVE, CHANGE, FORWARD, UPDATE, FAILURE = "start", "save", "change", "forward", "update", "failure"

# What a holder is.
MODULE, OPTIMIZER, SCHEDULER, SCALER, GENERATOR = "module", "optimizer", "scheduler", "scaler", "generator"
DATA, OBJECT, VARIABLE = "data", "object", "variable"
# A key within an optimizer's or a scheduler's saved state begins with that role and this mark.
OWNER_MARK = "|"
# The digest of bytes that are a pickle begins with this. What they hold is not seen.
PICKLE_MARK = "#pickle "
# What a trial puts in place of a value: the fresh run's, or one that is far from both runs'.
FRESH_VALUE, FAR_VALUE = "fresh", "far"


@dataclass(kw_only=True)
class Value:
    """A tensor, a number, a flag or a plain container."""

    # One of the kinds of `lost`, in docs/reference/check-resume.md.
    kind: str
    # Equal for equal values. A number is its own digest, whether Python or a tensor holds it.
    digest: str
    # For a reader, where the digest will not do.
    text: str | None = field(default=None, metadata=OPTIONAL)
    dtype: str | None = field(default=None, metadata=OPTIONAL)
    device: str | None = field(default=None, metadata=OPTIONAL)
    shape: list[int] | None = field(default=None, metadata=OPTIONAL)
    # A few evenly spaced elements, which show how far apart two tensors are.
    sample: list[float] | None = field(default=None, metadata=OPTIONAL)
    # Of a parameter: the path of the first one that is the same tensor, and whether it trains and an optimizer has it.
    tied_to: str | None = field(default=None, metadata=OPTIONAL)
    trainable: bool | None = field(default=None, metadata=OPTIONAL)
    stepped: bool | None = field(default=None, metadata=OPTIONAL)
    # Of a scheduler's optimizer, whose name is the digest: whether that one has stepped in the stretch.
    drives: bool | None = field(default=None, metadata=OPTIONAL)
    # Of a tensor that is trained outside any module: the script's own name for it.
    known_as: str | None = field(default=None, metadata=OPTIONAL)
    # Of a dict from names to numbers, such as a vocabulary: a checksum of its first items.
    numbering: int | None = field(default=None, metadata=OPTIONAL)
    # Whether it is a time that the script read from a clock.
    is_clock: bool | None = field(default=None, metadata=OPTIONAL)
    # Whether it is so large that the digest covers only its beginning.
    is_partial: bool | None = field(default=None, metadata=OPTIONAL)
    # Whether it may be mere bookkeeping, so that only its effect can show that it is training state.
    incidental: bool | None = field(default=None, metadata=OPTIONAL)


@dataclass(kw_only=True)
class Holder:
    """An object or a variable, with the values that it holds directly or in plain containers."""

    name: str
    role: str
    class_name: str
    # Whether it is a variable of the user's, a module, an optimizer, or an object of one of the user's classes.
    is_users: bool = True
    # Other ways to reach it. Two runs need not find the same one first.
    aliases: list[str] = field(default_factory=list)
    # Of a module or an optimizer: whether it has run or stepped since the stretch began.
    ran: bool = False
    # By the path that follows the holder's name. In a change, None for a holder that is as it was.
    values: dict[str, Value] | None = None


@dataclass(kw_only=True)
class Stretch(Event, name="stretch"):
    """Begins the steps that are followed closely: those after a save, or the first ones of a run."""

    number: int
    # As the script counts them, and as the step events do. They differ by the steps that a scaler skipped.
    steps_done: int
    recorded_steps: int
    after_save: bool
    # Of a resumed run: the followed line that was running as its first pass began. None unless all were followed.
    called_from: str | None = field(default=None, metadata=OPTIONAL)


@dataclass(kw_only=True)
class Inventory(Place, Event, name="inventory"):
    point: str
    stretch: int
    # How many updates of the stretch came before it.
    updates: int
    holders: list[Holder]
    # False where the search met a limit.
    complete: bool = True
    # Of a change: the lines that ran before its own with no look after them. Any of them may have made it.
    missed: list[str] | None = field(default=None, metadata=OPTIONAL)


@dataclass(kw_only=True)
class Batch:
    """One that a DataLoader handed out."""

    # A digest of the indices of its samples, where they have any.
    indices: str | None
    # Its number, from 1, among those that the workers have made since they began the epoch.
    of_workers: int | None


@dataclass(kw_only=True)
class WorkerDraws(Event, name="worker-draws"):
    """A loader's worker drew from these generators as it made its first batch."""

    generators: list[str]


@dataclass(kw_only=True)
class Update(Event, name="update"):
    """One call of an optimizer in a stretch, with the passes that led to it."""

    stretch: int
    # How often this optimizer has been called in the stretch, this time included.
    step: int
    # For each pass, the digests of its inputs, with colons between them.
    inputs: list[str]
    batch_size: int | None
    losses: list[float]
    rates: list[float]
    gradients: str
    gradient_sample: list[float]
    # Whether gradients were already there when the stretch's first backward pass began.
    had_gradients: bool
    # By a gradient scaler.
    skipped: bool
    on_gpu: bool
    # Since the update before. Some loops fetch a batch ahead, and an evaluation's are among them.
    batches: list[Batch] | None = field(default=None, metadata=OPTIONAL)


@dataclass(kw_only=True)
class EarlierWeights:
    """The digest that one trained tensor had at an earlier step."""

    digest: str
    updates: int
    steps_done: int


@dataclass(kw_only=True)
class Save(Place, Event, name="save"):
    """Everything that one process wrote between two steps."""

    stretch: int
    files: list[str]
    # By each digest, the keys that it was saved under. A key repeats where one file holds a tensor twice under it.
    contents: dict[str, list[str]]
    # The dtype of each saved tensor that is narrower than float32, by digest.
    narrow: dict[str, str]
    # Digests of the inputs of the run's first step, and of the step before this save.
    first_inputs: list[str]
    last_inputs: list[str]
    # Those that it holds, as the save of a copy does, or that of a target network.
    earlier_weights: list[EarlierWeights] | None = field(default=None, metadata=OPTIONAL)


@dataclass(kw_only=True)
class FileUse(Place, Event, name="file-use"):
    """A resumed run opened a file of the save, or looked for a checkpoint that is not part of it."""

    path: str
    is_saved: bool


@dataclass(kw_only=True)
class Raised(Place, Event, name="raised"):
    message: str
