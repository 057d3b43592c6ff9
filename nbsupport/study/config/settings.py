"""Every setting of a study, with its default and its limits. docs/settings.md explains them."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from nbsupport.study.config.fields import (
    AS_LIST,
    BOUNDED,
    NOT_EMPTY,
    UNIQUE,
    UNIQUE_LIST,
    AttackSource,
    ClassNames,
    Count,
    Eps,
    FeatureSpace,
    FilePath,
    ImportPath,
    Integer,
    Name,
    NameOrIndex,
    Number,
    PluginValue,
    PositiveCount,
    PositiveNumber,
    Rate,
    Section,
    Text,
    infer_type,
)
from nbsupport.study.config.paths import NOTEBOOK_PATHS, get_working_directory

MAX_DEPTH_TIMES_WIDTH = 20_000  # a wide residual network of 70 × 256 has 17,920
MAX_SWEEP_RUNS = 10_000
TRANSFER_MODEL = "standard.transfer_model"
# Keys of `model` that describe the data or the detectors, and so hold for every model of a run.
_SHARED_MODEL_KEYS = ("size", "classes", "layers", "bit_depth", "transparency")


def _parse_notebook_number(value: Any) -> str:
    """Convert `4`, `04` or that notebook's file name to `"04"`."""
    for number, path in NOTEBOOK_PATHS.items():
        if str(value).zfill(2) in (number, path.stem, path.name):
            return number
    raise ValueError(f"should be one of {', '.join(NOTEBOOK_PATHS)}")


def _expand_art_attack(value: Any) -> Any:
    """Expand a bare class name to the fields of an `ArtAttack`."""
    return {"name": value} if isinstance(value, str) else value


NotebookNumber = Annotated[str, BeforeValidator(_parse_notebook_number)]
ImageSide = Annotated[Integer, Field(ge=1, le=1024)]
ClassIndex = Annotated[Integer, Field(ge=0, le=100_000)]
# No text: a run.json could otherwise name any function together with a command for it.
ModelArgument = Annotated[StrictBool | int | Number | list[int], BeforeValidator(infer_type)]
ClassSelection = Annotated[list[NameOrIndex], Field(max_length=1000), AS_LIST, UNIQUE]
GridAxis = Annotated[list[Any], Field(min_length=1, max_length=MAX_SWEEP_RUNS), AS_LIST, UNIQUE]


class Parts(Section):
    training: Count | None = None
    validation: Count = 1000
    calibration: PositiveCount = 1000
    attacker: Count = 1500
    tuning: Count = 60
    test: PositiveCount = 140
    rest: Count | None = None


class Model(Section):
    architecture: Literal["simplenet", "dualpath", "densenet", "airbench"] = "simplenet"
    depth: Annotated[Integer, Field(ge=1, le=250)] = 5
    width: Annotated[Integer, Field(ge=1, le=512)] = 8
    shipped: bool = False
    pretrained: Text | None = None
    source: ImportPath | None = None
    arguments: Annotated[dict[Text, ModelArgument], BOUNDED] = {}
    weights: FilePath | None = None
    weights_key: Text | None = None
    mean: Annotated[list[Annotated[Number, Field(ge=-1, le=1)]], BOUNDED, AS_LIST] = []
    std: Annotated[list[Annotated[Number, Field(ge=1e-6, le=1)]], BOUNDED, AS_LIST] = []
    size: Annotated[list[ImageSide], Field(max_length=2), AS_LIST] = []
    classes: ClassNames = []
    layers: Annotated[list[NameOrIndex], Field(max_length=1000), AS_LIST, UNIQUE] = []
    unseen: bool = False
    bit_depth: Annotated[Count, Field(ge=8, le=16)] | None = None
    transparency: Literal["auto", "drop", "white", "black"] = "auto"

    @property
    def external(self) -> bool:
        """Whether the network comes from the user's code or from timm."""
        return bool(self.source or self.pretrained)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if sum(map(bool, (self.shipped, self.pretrained, self.source))) > 1:
            raise ValueError("should set only one of shipped, pretrained and source")
        if self.source and not self.weights:
            raise ValueError("source needs weights, the path of a weights file")
        if not self.external and any((self.weights, self.arguments, self.mean, self.std)):
            raise ValueError("weights, arguments, mean and std need source or pretrained")
        if self.weights and not (self.mean and self.std):
            raise ValueError(
                "weights needs the mean and std of the training normalisation, for images in "
                "[0, 1]. If there was none, write mean: 0 and std: 1"
            )
        if {len(self.mean), len(self.std)} - {0, 1, 3}:
            raise ValueError("mean and std should have 1 or 3 numbers")
        if self.depth * self.width > MAX_DEPTH_TIMES_WIDTH:
            raise ValueError(f"depth × width should be at most {MAX_DEPTH_TIMES_WIDTH:,}")
        return self


class Training(Section):
    epochs: Annotated[Integer, Field(ge=1, le=100_000)] = 8
    batch_size: Annotated[Integer, Field(ge=4, le=65_536)] = 128
    optimiser: Literal["muon", "sgd"] = "muon"
    learning_rate: Annotated[PositiveNumber, Field(le=100)] = 0.1
    shift: Annotated[Integer, Field(ge=0, le=8)] = 1
    flip: bool = True


class ArtAttack(Section):
    name: Text
    settings: Annotated[dict[Text, Annotated[Any, BeforeValidator(infer_type)]], BOUNDED] = {}


class PluginDetector(Section):
    source: ImportPath
    settings: Annotated[dict[Text, PluginValue], BOUNDED] = {}

    @model_validator(mode="before")
    @classmethod
    def _expand_source(cls, value: Any) -> Any:
        if not isinstance(value, str | Mapping | cls):
            raise ValueError("should be an import path, or a mapping with source and settings")
        return {"source": value} if isinstance(value, str) else value


class PluginAttack(PluginDetector):
    source: AttackSource


class Attacks(Section):
    suites: Annotated[list[Text], NOT_EMPTY, *UNIQUE_LIST] = [
        "paper", "hard", "standard", "control"
    ]  # fmt: skip
    only: Annotated[list[Text], Field(max_length=1000), AS_LIST, UNIQUE] = []
    max_images: Annotated[dict[Text, PositiveCount], BOUNDED] = {}
    source_classes: ClassSelection = []
    target_classes: ClassSelection = []
    hard_eps: Annotated[list[Eps], NOT_EMPTY, *UNIQUE_LIST] = [2 / 255, 4 / 255, 8 / 255]
    cw_steps: PositiveCount = 200
    universal_images: PositiveCount = 200
    universal_passes: Annotated[Integer, Field(ge=1, le=100_000)] = 20
    art: Annotated[
        list[Annotated[ArtAttack, BeforeValidator(_expand_art_attack)]], *UNIQUE_LIST
    ] = []
    own: Annotated[dict[Name, PluginAttack], BOUNDED] = {}


class Standard(Section):
    eps: Eps | None = None
    l2_eps: Annotated[PositiveNumber, Field(le=2000)] = 1.0
    pixels: PositiveCount = 12
    steps: PositiveCount = 100
    queries: PositiveCount = 1000
    transfer_model: Model | None = None
    transfer_width: Annotated[Integer, Field(ge=1, le=512)] = 8
    transfer_epochs: Annotated[Integer, Field(ge=1, le=100_000)] = 4


class Surrogates(Section):
    spaces: Annotated[list[FeatureSpace], NOT_EMPTY, *UNIQUE_LIST] = [
        "raw", "hog", "pca16", "pca32", "pca64"
    ]  # fmt: skip
    fit_size: Annotated[Integer, Field(ge=20, le=20_000)] = 3000
    grids: dict[Text, dict[Text, Annotated[list[PositiveNumber], NOT_EMPTY, *UNIQUE_LIST]]] = {}


class Baselines(Section):
    magnet_steps: PositiveCount = 1000
    pixelcnn_steps: PositiveCount = 600
    pixelcnn_width: Annotated[Integer, Field(ge=3, le=512)] = 16
    pixelcnn_depth: Annotated[Integer, Field(ge=0, le=40)] = 3
    robust_surrogate_steps: PositiveCount | None = None


class Swarm(Section):
    images: Count = 30
    queries: Annotated[Count, Field(ge=10)] = 2000
    eps: Eps = 0.3
    block: ImageSide = 2
    attacker_data: Text | None = None


class Sieve(Section):
    images: PositiveCount = 100
    source_class: ClassIndex | None = None
    target: ClassIndex | Literal["random", "all"] = "random"
    steps: PositiveCount = 200
    descent_eps: Annotated[list[Eps], *UNIQUE_LIST] = [1.0, 0.1]
    sign_eps: Annotated[list[Eps], *UNIQUE_LIST] = []
    threshold: Rate = 0.5

    @model_validator(mode="after")
    def _check_attack_count(self) -> Self:
        if not (self.descent_eps or self.sign_eps):
            raise ValueError("descent_eps and sign_eps should not both be empty")
        return self


class WhiteBox(Section):
    images: PositiveCount = 50
    steps: Annotated[Count, Field(ge=10)] = 40
    checks: bool = True
    certificates: PositiveCount | Literal["sample"] = 20


class Bounds(Section):
    min: Number | None = None
    max: Number | None = None
    max_drop: Annotated[Number, Field(ge=0)] | None = None
    max_rise: Annotated[Number, Field(ge=0)] | None = None


class Sweep(Section):
    grid: Annotated[dict[Text, GridAxis], BOUNDED] = {}
    detectors: Annotated[list[Text], *UNIQUE_LIST] = []

    @model_validator(mode="after")
    def _check_run_count(self) -> Self:
        if math.prod(map(len, self.grid.values())) > MAX_SWEEP_RUNS:
            raise ValueError(f"grid should have at most {MAX_SWEEP_RUNS:,} combinations")
        return self


class Settings(Section):
    name: Annotated[str, Field(max_length=200, pattern=r"^[^./\\\x00][^/\\\x00]*$")] = "quick"
    out: FilePath | None = None
    cache: FilePath | None = None
    notebooks: Annotated[list[NotebookNumber], NOT_EMPTY, *UNIQUE_LIST] = list(NOTEBOOK_PATHS)
    seed: Annotated[Integer, Field(ge=0, lt=2**31)] = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    engine: Literal["torch", "art"] = "torch"
    fp: Rate = 0.05
    eps: Eps = 8 / 255
    data: Text = "fashion_sample"
    parts: Parts = Parts()
    model: Model = Model()
    surrogate: Model | None = None
    training: Training = Training()
    attacks: Attacks = Attacks()
    standard: Standard = Standard()
    surrogates: Surrogates = Surrogates()
    baselines: Baselines = Baselines()
    swarm: Swarm = Swarm()
    sieve: Sieve = Sieve()
    white_box: WhiteBox = WhiteBox()
    detectors: Annotated[dict[Name, PluginDetector], BOUNDED] = {}
    only_detectors: Annotated[list[Text], *UNIQUE_LIST] = []
    expect: dict[Text, dict[Text, Bounds]] = {}
    baseline: FilePath | None = None
    sweep: Sweep = Sweep()

    @property
    def models(self) -> dict[str, Model]:
        """The models that the profile names, by the key of their setting."""
        others = {"surrogate": self.surrogate, TRANSFER_MODEL: self.standard.transfer_model}
        return {"model": self.model} | {key: model for key, model in others.items() if model}

    @model_validator(mode="after")
    def _check_other_models(self) -> Self:
        for name, model in list(self.models.items())[1:]:
            if model.shipped:
                raise ValueError(f"{name}.shipped should be false: only model can be shipped")
            for key in _SHARED_MODEL_KEYS:
                if getattr(model, key) not in (getattr(Model(), key), getattr(self.model, key)):
                    raise ValueError(f"{name}.{key} should be left out: model.{key} applies to it")
        return self

    @property
    def directory(self) -> Path:
        return get_working_directory() / (
            self.out.expanduser() if self.out else Path("runs", self.name)
        )

    def dump_result_settings(self) -> dict[str, Any]:
        """Return the settings that can change a result, as JSON values."""
        excluded_keys = {"name", "out", "cache", "notebooks", "expect", "baseline", "sweep"}
        return self.model_dump(mode="json", exclude=excluded_keys)
