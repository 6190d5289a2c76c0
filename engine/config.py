"""Every setting of a run. The flags, their help and their checks all come from this one class."""

import contextlib
import dataclasses
import math
import numbers
import os
from dataclasses import dataclass
from typing import Any, TypeVar

from engine.errors import UserError, suggestion

Part = TypeVar("Part")
DATA, LABELS, SPLITS, PIXELS = "Data", "Labels", "Splits", "Pixels and tiles"
MODEL, TRAINING, AUGMENTATION, SCORING = "Model", "Training", "Augmentation", "Scoring"
_UNSURE = ("ask", "skip", "positive", "negative", "class")
_RESIZING = ("pad", "area", "nearest", "none")
_POOLINGS = ("auto", "cls", "mean", "cls+mean", "depths")
MACHINE = "Machine and output"  # the one topic whose settings may change when a run resumes


def _setting(default: Any, topic: str, text: str, *choices: Any, most: float = math.inf) -> Any:
    metadata = {"topic": topic, "help": text, "choices": choices, "most": most}
    return dataclasses.field(default=default, metadata=metadata)


# fmt: off
@dataclass(frozen=True)
class Config:
    config: str = _setting("images", DATA, "NAME, NAME:RECIPE or a Python file.")
    data: str = _setting("", DATA, "A folder, zip, table, HDF5 or .npz file, shards or tfds:NAME.")
    workdir: str = _setting("", DATA, "The run folder. The same command resumes it.")
    from_data: str = _setting("", DATA, "A,B: settings that the data decides, unless given.")
    download: bool = _setting(False, DATA, "Fetch a TFDS data set that is not prepared yet.")
    positive_class: str = _setting("", DATA, "The disease. Read from the class names if empty.")
    balanced_subset: int = _setting(0, DATA, "Train on equal classes, of at most this many each.")
    drop_features: int = _setting(0, DATA, "Ignore this many of a table's leading features.")

    id_column: str = _setting("", LABELS, "The column that names each file or row.")
    label_column: str = _setting("", LABELS, "The column of classes.")
    label_columns: str = _setting("", LABELS, "A,B: a column of 0 and 1 for each finding.")
    group_column: str = _setting("", LABELS, "The column of patients or slides.")
    split_column: str = _setting("", LABELS, "The column that says train, valid or test.")
    label_folder: str = _setting("", LABELS, "The folder level of classes: 1 is just below --data.")
    group_folder: str = _setting("", LABELS, "The folder level of patients, or none.")
    uncertain: str = _setting("ask", LABELS, "What the -1 in labels of -1, 0 and 1 is.", *_UNSURE)
    blanks: str = _setting("ask", LABELS, "What a finding's blank is.", "ask", "absent", "unknown")
    classes: str = _setting("", LABELS, "THEIRS=OURS,... renames or merges, and THEIRS= drops.")
    skip_missing: bool = _setting(False, LABELS, "Leave out a table's rows that have no file.")

    valid_fraction: float = _setting(0.2, SPLITS, "Held out, if the data has none.", most=0.9)
    test_fraction: float = _setting(0.0, SPLITS, "Kept for a test, if the data has none.", most=0.9)
    folds: int = _setting(0, SPLITS, "Cross-validate with this many folds.")
    fold: int = _setting(0, SPLITS, "The fold that is held out, from 0.")
    split_seed: int = _setting(0, SPLITS, "Seeds the splits.", most=2**31 - 1)
    keep_split: bool = _setting(False, SPLITS, "Take the split of the --pretrained run.")

    image_size: int = _setting(96, PIXELS, "Side of an image or tile in pixels.", most=4096)
    image_width: int = _setting(0, PIXELS, "If not square; --image_size is the height.", most=4096)
    channels: int = _setting(3, PIXELS, "Grey or colour.", 1, 3)
    resize: str = _setting("area", PIXELS, "For other sizes; pad keeps proportions.", *_RESIZING)
    bit_depth: int = _setting(0, PIXELS, "Bits used in 16-bit files; 0 finds them.", most=16)
    window: str = _setting("", PIXELS, "CENTRE,WIDTH for all DICOM files, as 40,400 for CT.")
    tiles: bool = _setting(False, PIXELS, "Cut each image's tissue into tiles.")
    microns_per_pixel: float = _setting(0.0, PIXELS, "The model's resolution; 0 reads natively.")
    image_microns_per_pixel: float = _setting(0.0, PIXELS, "Resolution of files that state none.")
    labelled_centre: int = _setting(0, PIXELS, "Side of the square that a label describes.")
    stride: int = _setting(0, PIXELS, "Pixels from tile to tile; 0 judges all tissue once.")
    skip_edges: bool = _setting(False, PIXELS, "Leave out tiles that pass an image's edge.")
    tiles_per_image: int = _setting(0, PIXELS, "Train on at most this many tiles of one slide.")
    annotations: str = _setting("", PIXELS, "A folder of GeoJSON or ASAP files that label tiles.")
    unannotated: str = _setting("", PIXELS, "The class of tissue outside all regions, or none.")
    bags: bool = _setting(False, PIXELS, "Take each slide as a bag of its tiles' features.")
    encoder: str = _setting("", PIXELS, "What embeds a bag's tiles: hf:NAME, a folder or a run.")
    features_from: str = _setting("", PIXELS, "The encoder that bags state. Found from the data.")
    feature_width: int = _setting(0, PIXELS, "Features of one tile. Found from the data.")
    normalise_stain: bool = _setting(False, PIXELS, "Match colours to the training data's.")

    model: str = _setting("jet", MODEL, "jet, resnet18, resnet50, mlp, cnn7_bn and others.")
    width: int = _setting(0, MODEL, "Channels in jet's first stage; 0 suits the data.", most=1024)
    stages: int = _setting(4, MODEL, "Stages of a ResNet or jet that are kept.", 1, 2, 3, 4)
    crop: int = _setting(0, MODEL, "The network sees only this central square.")
    pretrained: str = _setting("", MODEL, "hf:NAME, a model's folder, imagenet, a run, none.")
    freeze: int = _setting(0, MODEL, "Leading stages left as they are; the stem is the first.")
    pooling: str = _setting("auto", MODEL, "Of a ViT's tokens.", *_POOLINGS)
    heads: int = _setting(0, MODEL, "A pretrained ViT's attention heads, if its files do not say.")
    pixel_mean: str = _setting("", MODEL, "R,G,B from 0 to 1, in place of pretrained weights' own.")
    pixel_std: str = _setting("", MODEL, "The deviation that goes with --pixel_mean.")

    epochs: int = _setting(0, TRAINING, "Passes over the data; 0 suits the data.")
    batch_size: int = _setting(0, TRAINING, "Over all devices; 0 suits the data.")
    norm_group: int = _setting(32, TRAINING, "Images that share BatchNorm's statistics; 0 all.")
    optimizer: str = _setting("muon", TRAINING, "", "sgd", "adam", "adamw", "rmsprop", "muon")
    learning_rate: float = _setting(0.0, TRAINING, "The peak rate; 0 suits optimizer and batch.")
    layer_decay: float = _setting(0.0, TRAINING, "A stage's rate over the next's; 0 suits.", most=1)
    schedule: str = _setting("linear", TRAINING, "", "constant", "linear", "cosine", "step")
    momentum: float = _setting(0.9, TRAINING, "Of SGD and Muon.", most=0.999)
    weight_decay: float = _setting(0.1, TRAINING, "Of kernels, under AdamW and Muon.")
    l2: float = _setting(0.0, TRAINING, "Penalty on the kernels of hidden dense layers.")
    label_smoothing: float = _setting(0.0, TRAINING, "Share spread over all classes.", most=0.9)
    local_loss: float = _setting(0.0, TRAINING, "Weight of scoring each spot, in jet or a ResNet.")
    balance_classes: bool = _setting(False, TRAINING, "Weigh every class equally in the loss.")
    miss_cost: float = _setting(1.0, TRAINING, "Weight of the positive class in the loss.")
    patience: int = _setting(0, TRAINING, "Stop after this many epochs without gain; 0 never.")
    seed: int = _setting(0, TRAINING, "Seeds weights, order and augmentation.", most=2**31 - 1)

    augment: bool = _setting(True, AUGMENTATION, "False turns all of the below off.")
    flips: str = _setting("none", AUGMENTATION, "", "none", "horizontal", "both", "dihedral")
    jitter: int = _setting(0, AUGMENTATION, "Largest shift by whole pixels, which is cheap.")
    rotation: float = _setting(0.0, AUGMENTATION, "Largest angle in degrees.", most=180)
    shift: float = _setting(0.0, AUGMENTATION, "Largest shift, as a share of the side.", most=1)
    shear: float = _setting(0.0, AUGMENTATION, "Largest shear in degrees.", most=80)
    zoom: float = _setting(0.0, AUGMENTATION, "Largest change of scale per axis.", most=0.9)
    stain: float = _setting(0.0, AUGMENTATION, "Jitter of haematoxylin and eosin.", most=1)
    contrast: float = _setting(0.0, AUGMENTATION, "Jitter of contrast and brightness.", most=1)

    views: int = _setting(1, SCORING, "Flips and turns averaged in a prediction.", 1, 2, 4, 8)
    target_recall: float = _setting(0.0, SCORING, "Pick the threshold for this recall.", most=1)
    calibrate: bool = _setting(True, SCORING, "Fit probabilities to validation data.")
    keep_balance: bool = _setting(False, SCORING, "Calibration leaves balanced classes balanced.")
    verdict: str = _setting("auto", SCORING, "The rule over tiles.", "auto", "max", "mean", "top")

    feed: str = _setting("auto", MACHINE, "Where examples wait.", "auto", "resident", "stream")
    cache_dir: str = _setting("", MACHINE, "Keeps decoded pixels; ~/.cache/patchjet if empty.")
    precision: str = _setting("auto", MACHINE, "bfloat16 on a GPU.", "auto", "float32", "bfloat16")
    accumulate: int = _setting(1, MACHINE, "Take each batch in this many parts, to save memory.")
    remat: bool = _setting(False, MACHINE, "Compute activations twice, to save memory.")
    deterministic: bool = _setting(False, MACHINE, "The same bits every time on a GPU, slower.")
    checkpoint_seconds: float = _setting(60.0, MACHINE, "Time between checkpoints in an epoch.")
    report: bool = _setting(True, MACHINE, "Write report.html and TensorBoard events.")
    shareable: bool = _setting(False, MACHINE, "No pictures, ids, groups or paths in pages.")
    profile: bool = _setting(False, MACHINE, "Record a profiler trace of a few steps.")
    coordinator: str = _setting("", MACHINE, "HOST:PORT of process 0, outside Slurm and Open MPI.")
    num_processes: int = _setting(0, MACHINE, "Processes in the job, with --coordinator.")
    process_id: int = _setting(0, MACHINE, "This process's number, from 0.")
    # fmt: on

    def __post_init__(self) -> None:
        for name, setting in SETTINGS.items():
            object.__setattr__(self, name, _checked(setting, getattr(self, name)))
        if self.pretrained == "none":
            object.__setattr__(self, "pretrained", "")
        if self.image_width == self.image_size:
            object.__setattr__(self, "image_width", 0)
        for_squares = {
            "--tiles": self.tiles,
            "--crop": self.crop,
            "--labelled_centre": self.labelled_centre,
            "--flips=dihedral": self.flips == "dihedral" and self.augment,
            "--views=8": self.views == 8,
            "A ViT": self.model == "vit",
        }
        for what in (what for what, asked in for_squares.items() if asked and self.image_width):
            raise UserError(
                f"{what} needs square images. Change it, or use --resize=pad and no --image_width."
            )
        for wrong, message in (
            (0 < self.image_width < 8, "--image_width must be 8 or more."),
            (self.folds == 1, "--folds must be 2 or more."),
            (self.fold >= max(self.folds, 1), "--fold must be less than --folds."),
            (self.valid_fraction == 0, "--valid_fraction must be above 0."),
            (self.valid_fraction + self.test_fraction >= 1, "The splits leave no training data."),
            (self.image_size < 8, "--image_size must be 8 or more."),
            (self.crop > self.image_size, "--crop must not exceed --image_size."),
            (self.freeze and not self.pretrained, "--freeze needs --pretrained."),
            (
                (self.heads or self.pixel_mean or self.pixel_std)
                and not self.pretrained + self.encoder,
                "--heads, --pixel_mean and --pixel_std need --pretrained.",
            ),
            (self.encoder and not self.bags, "--encoder is for bags. Use --pretrained."),
            (self.annotations and self.bags, "--annotations label tiles. Use --config=images."),
            (self.unannotated and not self.annotations, "--unannotated needs --annotations."),
            (self.accumulate == 0, "--accumulate must be 1 or more."),
            (
                self.label_columns and {self.label_column, self.label_folder} - {"", "none"},
                "Give only one of --label_columns, --label_column and --label_folder.",
            ),
            (self.keep_split and not self.pretrained, "--keep_split needs --pretrained=RUN."),
            (self.miss_cost == 0, "--miss_cost must be above 0."),
            (
                self.channels == 1 and (self.stain or self.normalise_stain),
                "Stains need colour. With --channels=1, set --stain=0 and --normalise_stain=false.",
            ),
            (
                self.coordinator and self.process_id >= self.num_processes,
                "--coordinator needs --num_processes, and a --process_id below it.",
            ),
        ):
            if wrong:
                raise UserError(message)

    def replace(self, **changes: Any) -> "Config":
        for name in changes.keys() - SETTINGS.keys():
            raise UserError(f"There is no setting {name}. {suggestion(name, list(SETTINGS))}")
        left = ",".join(name for name in self.open if name not in changes)
        changes.setdefault("from_data", left)
        return dataclasses.replace(self, **changes)

    @property
    def open(self) -> list[str]:
        """The settings that the data is yet to decide. One that is replaced leaves this list."""
        return [name for name in self.from_data.split(",") if name]

    def part(self, kind: type[Part]) -> Part:
        """A lower layer's own settings: a dataclass whose fields are settings, or such classes."""
        fields: Any = dataclasses.fields(kind)  # type: ignore[arg-type]
        return kind(
            *(getattr(self, f.name) if f.name in SETTINGS else self.part(f.type) for f in fields)
        )

    def only(self, *topics_or_names: str) -> "Config":
        """These settings, with defaults for the rest: a key for what depends on them alone."""
        return Config(**{name: getattr(self, name) for name in names_in(*topics_or_names)})


SETTINGS = {setting.name: setting for setting in dataclasses.fields(Config)}


def names_in(*topics_or_names: str) -> list[str]:
    wanted = set(topics_or_names)
    return [name for name, s in SETTINGS.items() if wanted & {name, s.metadata["topic"]}]


def _checked(setting: dataclasses.Field, value: Any) -> Any:
    kind: Any = type(setting.default)
    choices, most = setting.metadata["choices"], setting.metadata["most"]
    if setting.name.endswith(("_folder", "_class")) and isinstance(value, numbers.Integral):
        value = str(int(value))  # a level or a class is a number or a name
    if setting.name == "window" and value != "":
        value = _window(value)
    accepted: Any = {str: (str, os.PathLike), int: numbers.Integral, float: numbers.Real}
    if not isinstance(value, accepted.get(kind, kind)):
        raise UserError(f"--{setting.name} must be of type {kind.__name__}, not {value!r}.")
    value = kind(value)
    if choices and value not in choices:
        advice = suggestion(str(value), [str(choice) for choice in choices])
        raise UserError(f"--{setting.name} cannot be {value}. {advice}")
    if kind in (int, float) and not (math.isfinite(value) and 0 <= value <= most):
        allowed = "0 or more" if most == math.inf else f"between 0 and {most}"
        raise UserError(f"--{setting.name} must be {allowed}, not {value}.")
    return value


def _window(value: Any) -> str:
    """In one spelling, from text or a pair."""
    with contextlib.suppress(TypeError, ValueError):
        centre, width = map(float, value.split(",") if isinstance(value, str) else value)
        if math.isfinite(centre) and 0 < width < math.inf:
            return f"{centre:.10g},{width:.10g}"
    raise UserError(f"--window must be CENTRE,WIDTH with a width above 0, not {value}.")
