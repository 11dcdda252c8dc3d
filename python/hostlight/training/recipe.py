"""Recipes: the complete configuration of a training run, read from TOML.

A recipe contains no paths, so it can be stored in a model's card and used on another machine.
"""

import tomllib
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, field

from hostlight.errors import InputError
from hostlight.formats import RECIPE, migrate_record
from hostlight.networks.labels import LABELS
from hostlight.simulation.compact import Prior
from hostlight.simulation.injection import Injection
from hostlight.simulation.population import Population
from hostlight.simulation.settings import Count, NonNegative, Positive, Settings, UnitInterval

RECIPE_DIRECTORY = Path(__file__).parent / "recipes"

NetworkSelection = Literal["both", "remover", "estimator"]
SettingsT = TypeVar("SettingsT", bound=Settings)


class ModelSettings(Settings, frozen=True):
    """The `[model]` table. Unset fields come from the card of the starting model, if any."""

    family: Literal["compact", "paper"] | None = None
    frame: Count | None = None
    labels: tuple[str, ...] = ()
    label_margin: Annotated[float, Meta(gt=0, lt=0.5)] | None = None
    remover: dict[str, Any] = field(default_factory=dict)
    estimator: dict[str, Any] = field(default_factory=dict)
    preparation: dict[str, Any] = field(default_factory=dict)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Valid ranges that override those measured on the training images."""
    pixel_scale: Positive | None = None
    """Arcseconds per pixel of the survey that a `[prior]` describes."""
    half: bool = False
    """Store the weight matrices in float16, which halves the file size."""
    imagenet: bool = False
    """Start a new GaMPEN's VGG16 from its ImageNet weights, which are downloaded."""
    new_remover: bool = False
    """Keep only the estimator of the starting model, as in Tian et al. (2025), section 4.3."""

    def __post_init__(self) -> None:
        if unknown_labels := set(self.labels) - set(LABELS):
            raise ValueError(f"Unknown label {min(unknown_labels)!r}; use {', '.join(LABELS)}")


class DataSettings(Settings, frozen=True):
    """The `[data]` table: the sizes of the training, validation and test sets."""

    galaxies: Count = 150_000
    """The number of galaxies to draw from a `[population]`."""
    split: tuple[NonNegative, ...] = (0, 0, 90, 10, 0)
    """The relative sizes of the remover's training and validation sets, the estimator's, and the
    test set. A network whose set is empty uses the other network's."""
    remover_galaxies: Count | None = None
    """The maximum total size of the remover's two sets. The other three divide the remainder."""
    views: Count = 4
    """Training images per host drawn from a `[prior]`, each with a new AGN, noise and mask."""
    validation: Count = 2048
    """The size of the validation set, if its images are simulated on demand."""
    calibration: Count = 2048
    """The number of training images that set the label scaler, stretch peak and valid ranges."""
    simulated_share: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    """The fraction of each batch that is simulated, when training on a data set."""
    magnitude_edges: tuple[float, ...] = ()
    balanced_size: Count = 70_000
    """With `magnitude_edges`, the estimator's training set is resampled to this size."""
    test_samples: Count = 1000
    """Dropout passes for each galaxy of the test set."""

    def __post_init__(self) -> None:
        if len(self.split) != 5 or not (any(self.split[0:4:2]) and any(self.split[1:4:2])):
            raise ValueError("`split` needs five numbers, with a training and a validation set")
        if self.remover_galaxies and not any(self.split[2:]):
            raise ValueError("`remover_galaxies` needs a `split` with an estimator or test set")


class Stage(Settings, frozen=True):
    """One `[stages.NAME]` table. Stages run in the order written."""

    trains: NetworkSelection = "both"
    images: Positive | None = None
    seconds: Positive | None = None
    """The stage ends at the first limit reached. With neither, an epoch is one pass of the data."""
    epochs: Count = 10
    """The number of validation passes and checkpoints."""
    keep: Literal["best", "last"] = "best"
    batch_size: Count = 256
    """Images per step, on each device."""
    batches_at_once: Count = 4
    """The number of batches that are simulated or read, and prepared, in one call."""
    augment: Literal["none", "mirror", "reflect", "rotate"] = "none"
    bfloat16: bool = True
    """Run the networks in bfloat16 on a GPU. A CPU always uses float32."""

    optimiser: Literal["muon", "adamw", "adam", "sgd"] = "muon"
    learning_rate: Positive = 3e-3
    rate_factors: dict[str, NonNegative] = field(default_factory=dict)
    """Factors on the learning rate of the layers whose names begin with each key."""
    momentum: Annotated[float, Meta(ge=0, lt=1)] = 0.95
    """Used by Muon and SGD."""
    weight_decay: NonNegative = 0.0
    warmup: Annotated[int, Meta(ge=0)] = 0
    """The number of steps of linear learning-rate warm-up."""
    decay: UnitInterval = 0.0
    """The final fraction of the stage, over which the learning rate decays linearly to zero."""
    keep_statistics: bool = False
    """Freeze batch normalisation's running statistics, so that small batches add no noise."""
    clip: Positive | None = None
    """The maximum gradient norm."""

    joint_weight: UnitInterval = 0.3
    """The weight of a source's joint NLL. The marginal NLLs of its images have the remainder."""
    joint_scale_factor: Positive = 1.3
    """The joint NLL multiplies each band's own scale by this, so the network learns a smaller one.
    Gaussians that are fitted to heavy-tailed errors otherwise give colours too wide intervals."""
    window: Count = 14
    window_weight: Positive = 100.0
    attention: NonNegative = 0.05
    """S_att, lambda and P_att of Tian et al. (2025), eq. 6."""
    coded_window: bool = False
    """Position the window as the authors' code does, and not as their paper prints it."""
    adversarial_weight: NonNegative = 0.0
    """At zero there is no discriminator."""
    discriminator_steps: Count = 2
    blind_discriminator: bool = False
    """Normalise its last feature map even when that is one pixel, as the authors' code does."""
    linked: bool = True
    """Whether the estimator trains on the remover's hosts, or on the true hosts."""

    def __post_init__(self) -> None:
        if self.adversarial_weight and self.trains == "estimator":
            raise ValueError("`adversarial_weight` needs a stage that trains the remover")


class Recipe(Settings, frozen=True):
    """A whole run. Simulated galaxies come from `population` if there is one, else `prior`."""

    format: int = RECIPE.current_version
    seed: Annotated[int, Meta(ge=0)] = 0
    model: ModelSettings = field(default_factory=ModelSettings)
    prior: Prior | None = None
    population: Population | None = None
    injection: Injection = field(default_factory=Injection)
    test_injection: Injection | None = None
    """AGN injection for validation and testing. The default is `injection`."""
    data: DataSettings = field(default_factory=DataSettings)
    stages: dict[str, Stage] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.prior is not None and self.population is not None:
            raise ValueError("Set `[prior]` or `[population]`, not both")


def list_shipped_recipes() -> list[str]:
    return sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.toml"))


def merge_tables(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated recursively with `changes`."""
    merged = dict(base)
    for key, value in changes.items():
        is_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge_tables(merged[key], value) if is_nested else value
    return merged


def read_tables(
    recipe: str | Path, directory: Path = Path(), visited_paths: tuple[Path, ...] = ()
) -> dict[str, Any]:
    """Read `recipe`, a name or a path relative to `directory`, merged with those it extends."""
    shipped_names = list_shipped_recipes()
    if recipe in shipped_names:
        path = RECIPE_DIRECTORY / f"{recipe}.toml"
    elif not (path := directory / Path(recipe).expanduser()).is_file():
        choices = ", ".join(shipped_names)
        raise InputError(f"{path}: no such recipe. Pass a TOML file, or one of: {choices}.")
    if path.resolve() in visited_paths:
        raise InputError(f"{path}: this recipe extends itself. Remove one `extends`.")
    try:
        tables = migrate_record(RECIPE, tomllib.loads(path.read_text(encoding="utf-8-sig")), path)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: not a TOML file in UTF-8 ({error}).") from error
    if (parent := tables.pop("extends", None)) is None:
        return tables
    if not isinstance(parent, str):
        raise InputError(f"{path}: `extends` must be one recipe's name or path, in quotes.")
    return merge_tables(read_tables(parent, path.parent, (*visited_paths, path.resolve())), tables)


def _apply_override(tables: dict[str, Any], dotted_key: str, value: Any) -> None:
    prefix, _, nested_key = dotted_key.partition(".")
    for key in list(tables) if prefix == "*" else [prefix]:
        if nested_key:
            if not isinstance(tables.get(key), dict):
                tables[key] = {}
            _apply_override(tables[key], nested_key, value)
        elif value is None:
            tables.pop(key, None)
        else:
            tables[key] = deepcopy(value)


def load_recipe(
    recipe: str | Path | Recipe | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> Recipe:
    """Read and validate a recipe: a shipped recipe's name, a TOML file, or its tables.

    `overrides` maps dotted keys, such as ``"stages.joint.batch_size"``, to values. A ``*`` matches
    every stage, and None resets a field to its default.
    """
    if isinstance(recipe, str | Path):
        origin, tables = f"Recipe {recipe}", read_tables(recipe)
    else:
        origin, tables = "Recipe", migrate_record(RECIPE, msgspec.to_builtins(recipe), "Recipe")
    stages = tables.get("stages")
    tables = deepcopy(tables)
    for key, value in (overrides or {}).items():
        table, name, *fields = [*key.split("."), ""]
        if table == "stages" and any(fields) and name not in ("*", *(stages or ())):
            choices = ", ".join(stages or ["none"])
            raise InputError(f"{origin} has no stage {name!r}; it has {choices}.")
        _apply_override(tables, key, value)
    if isinstance(stages := tables.get("stages"), dict):
        for name, stage in stages.items():  # msgspec's message would not name the stage.
            _convert_table(stage, Stage, origin, f"stages.{name}")
    return _convert_table(tables, Recipe, origin)


def _convert_table(table: Any, schema: type[SettingsT], origin: str, key: str = "") -> SettingsT:
    try:
        return msgspec.convert(table, schema)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$")
        location = f" - at `{(key + path.rstrip('`')).lstrip('.')}`" if key or path else ""
        raise InputError(f"{origin}: {cause}{location}. The manual lists every field.") from error
