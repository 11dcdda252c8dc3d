"""Run a recipe's stages, for both model families."""

import logging
import signal
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import torch

from hostlight import __version__
from hostlight.errors import InputError, require_extra
from hostlight.formats import Record, compute_file_digest
from hostlight.inference.pipeline import has_prior_density
from hostlight.kernels.precision import use_single_precision
from hostlight.networks.card import Card
from hostlight.networks.model import Model, load_model, resolve_model_path, save_model
from hostlight.progress import track_progress
from hostlight.simulation.compact import Prior
from hostlight.simulation.settings import derive_seed
from hostlight.training import initialisation, learned_prior, run_directory
from hostlight.training.data_provider import DataProvider
from hostlight.training.devices import choose_device, get_local_rank
from hostlight.training.input_data import Stamps, read_input_data
from hostlight.training.recipe import Recipe, load_recipe
from hostlight.training.run_directory import History, RunDirectory, write_rows
from hostlight.training.stage import StageModule
from hostlight.training.testing import run_test_set

with require_extra("train", "Training"):
    from lightning.pytorch import Trainer

_PLOT_INTERVAL_SECONDS = 60
_IMAGES_PER_PRIOR_IMAGE = 10
"""Training images per image that measures the learned prior, which bounds its share of the time."""
_logger = logging.getLogger(__name__)


@use_single_precision()
def train(
    recipe: str | Path | Recipe | Mapping[str, Any],
    output: Path | str,
    *,
    overrides: Mapping[str, Any] | None = None,
    data: Path | str | None = None,
    psfs: Stamps = None,
    stars: Stamps = None,
    start: Path | str | None = None,
    device: torch.device | str = "auto",
    devices: int = 1,
    progress: bool = False,
) -> Path:
    """Train a model, or resume its training, and return the path of its file.

    Args:
        recipe: A shipped recipe's name, a TOML file, or a `Recipe`.
        output: The run directory. It receives `model.safetensors`, `history.csv` and `loss.png`,
            and in `test` the results and truth of the test set, if the recipe has one.
        overrides: Changes to the recipe by dotted key, as in ``{"stages.*.batch_size": 1024}``.
        data: A data set to train on, instead of the recipe's simulator.
        psfs: PSFs for the simulator: FITS files, an .npy file, or arrays.
        stars: Cutouts of stars to inject as AGN. By default, stars are simulated from the PSFs.
        start: The name or path of a model that provides the initial weights.
        device: ``"cpu"``, ``"cuda"``, or ``"auto"`` for a GPU if there is one.
        devices: The number of data-parallel GPUs or CPU processes. Above 1, Lightning runs the
            calling script once for each.
        progress: Show a progress bar, and a line for each epoch.
    """
    recipe = load_recipe(recipe, overrides)
    if not recipe.stages:
        raise InputError("The recipe has no [stages.NAME] table, so there is nothing to train.")
    base_model = load_model(start) if start else None
    card = initialisation.build_initial_card(recipe, base_model.card if base_model else None)
    if recipe.population is None and recipe.prior is None and data is None:
        recipe = msgspec.structs.replace(recipe, prior=Prior())
    input_data = read_input_data(recipe, card.frame, psfs, stars, data)
    provider = DataProvider(recipe, card.frame, input_data, choose_device(device, devices))

    digests = input_data.compute_digests()
    if start:
        digests["start"] = compute_file_digest(resolve_model_path(start))
    request = msgspec.to_builtins(recipe) | {"inputs": digests}
    directory = RunDirectory(Path(output).expanduser())
    if directory.is_finished(request):
        return directory.model

    rng_devices = [provider.device] if provider.device.type == "cuda" else []
    with _silence_lightning(), torch.random.fork_rng(rng_devices):
        if checkpoint := directory.load_checkpoint():
            card = Card(**checkpoint["card"])
        else:
            provenance = _build_provenance(recipe, request, base_model)
            card = replace(initialisation.calibrate_card(card, provider), recipe=provenance)
        model = initialisation.build_model(card, recipe, base_model)
        initialisation.validate_stages(model, provider)
        model.to(provider.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        _TrainingRun(request, model, provider, directory, devices, progress).run_stages(checkpoint)
    return directory.model


def _build_provenance(recipe: Recipe, request: Record, base_model: Model | None) -> Record:
    """Return the value of `Card.recipe`: the settings and inputs that produced the model."""
    provenance = {key: value for key, value in request.items() if value is not None}
    provenance["hostlight"] = __version__
    if "dataset" in request["inputs"] and "prior" in provenance:  # It describes no data set.
        provenance["simulated_prior"] = provenance.pop("prior")
    untrained = {"remover", "estimator"}
    if base_model:
        provenance["started_from"] = base_model.card.recipe
        untrained = set(base_model.card.recipe.get("untrained", ()))
        untrained |= {"remover"} if recipe.model.new_remover else set()
    for stage in recipe.stages.values():
        untrained -= untrained if stage.trains == "both" else {stage.trains}
    return provenance | {"untrained": sorted(untrained)}


@contextmanager
def _silence_lightning() -> Iterator[None]:
    """Suppress Lightning's warnings and its log records below WARNING."""
    loggers = [logging.getLogger(f"lightning.{package}") for package in ("pytorch", "fabric")]
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", module="lightning")
        for logger in loggers:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield


@dataclass
class _TrainingRun:
    """Trains a model stage by stage. With several processes, only rank 0 writes files."""

    request: Record
    model: Model
    provider: DataProvider
    directory: RunDirectory
    device_count: int
    show_progress: bool

    def __post_init__(self) -> None:
        self.recipe = self.provider.recipe
        self.history: History = []
        self.outcomes: dict[str, Record] = {}
        self._is_rank_zero, self._last_plot_time = True, time.monotonic()

    def run_stages(self, checkpoint: Record | None) -> None:
        if checkpoint:
            self.history, self.outcomes = checkpoint["history"], checkpoint["outcomes"]
        for name in self.recipe.stages:
            if name not in self.outcomes:
                self._train_stage(name, checkpoint["stage"] if checkpoint else None)
                checkpoint = None
        if self._is_rank_zero:
            self._store_learned_prior()
            self._save_model()
            self._plot_history(self.history)
            if self.recipe.data.split[-1]:
                run_test_set(self.model, self.provider, self.directory.test)
            self.directory.write_record(self.request, finished=True)
            self.directory.checkpoint.unlink(missing_ok=True)

    def _store_learned_prior(self) -> None:
        """Add the prior that the draws follow to the card, if they have a prior's density."""
        card, provider, prior = self.model.card, self.provider, self.recipe.prior
        if not (prior and has_prior_density(card)):
            return
        trained_count = sum(outcome["images"] for outcome in self.outcomes.values())
        image_count = min(trained_count // _IMAGES_PER_PRIOR_IMAGE, learned_prior.MAX_IMAGE_COUNT)
        is_trained = "estimator" not in card.recipe.get("untrained", ())
        if image_count >= learned_prior.MIN_IMAGE_COUNT and is_trained:
            fields = learned_prior.measure_learned_population(
                self.model, prior, provider.input_data.psfs, image_count, provider.device
            )
            self.model.card = replace(card, recipe=card.recipe | {"learned_population": fields})

    def _build_trainer(self, module: StageModule) -> Trainer:
        device, is_adversarial = self.provider.device, module.discriminator is not None
        first_index = (device.index or 0) - get_local_rank()
        gpu_indices = list(range(first_index, first_index + self.device_count))
        ddp_strategy = "ddp_find_unused_parameters_true" if is_adversarial else "ddp"
        return Trainer(
            accelerator=device.type,
            devices=gpu_indices if device.type == "cuda" else self.device_count,
            strategy=ddp_strategy if self.device_count > 1 else "auto",
            max_epochs=module.stage.epochs - module.state.epoch,
            benchmark=True,
            use_distributed_sampler=False,
            barebones=True,
        )

    def _train_stage(self, name: str, snapshot: Record | None) -> None:
        stage, seed = self.recipe.stages[name], derive_seed(self.recipe.seed, "stage", name)
        module = StageModule(self.model.to(self.provider.device), stage, self.provider, seed)
        if snapshot:
            module.load_snapshot(snapshot)
        elif "started_from" in self.model.card.recipe and stage.keep == "best":
            module.run_validation({})  # The initial weights are kept if no epoch lowers the loss.
        trainer, state = self._build_trainer(module), module.state
        self._is_rank_zero = trainer.is_global_zero
        if self._is_rank_zero:
            self.directory.write_record(self.request, finished=False)
            module.on_epoch = partial(self._record_epoch, name, module)
        show_progress = self.show_progress and self._is_rank_zero
        with track_progress(None, show=show_progress, name=name) as module.on_step:
            if state.epoch < stage.epochs:
                _fit_module(trainer, module)
        module.restore_best_weights()
        self.model.zero_grad()
        self.history += [{"stage": name} | row for row in state.history]
        self.outcomes[name] = {"images": state.images, "kept_epoch": state.best_epoch}
        if not state.best_epoch and self._is_rank_zero:
            _logger.warning(
                f"No epoch of stage {name} improved on its initial weights; keeping them."
            )

    def _record_epoch(self, name: str, module: StageModule) -> None:
        state, epoch_count = module.state, module.stage.epochs
        history = self.history + [{"stage": name} | row for row in state.history]
        checkpoint = {"card": asdict(self.model.card), "history": self.history}
        checkpoint |= {"outcomes": self.outcomes, "stage": module.build_snapshot()}
        self.directory.save_checkpoint(checkpoint)
        write_rows(self.directory.history, history)
        if state.best_epoch == state.epoch < epoch_count:
            self._save_model()
        if time.monotonic() - self._last_plot_time > _PLOT_INTERVAL_SECONDS:
            self._plot_history(history)
        if self.show_progress:
            summary = run_directory.format_epoch_summary(history[-1], epoch_count)
            print(summary, file=sys.stderr, flush=True)

    def _save_model(self) -> None:
        card = self.model.card
        self.model.card = replace(card, recipe=card.recipe | {"finished_stages": self.outcomes})
        save_model(self.model, self.directory.model, half=self.recipe.model.half)
        self.model.card = card

    def _plot_history(self, history: History) -> None:
        if find_spec("matplotlib"):  # A training machine may have only torch and Lightning.
            run_directory.plot_loss_curves(history, self.directory.curves)
        self._last_plot_time = time.monotonic()


def _fit_module(trainer: Trainer, module: StageModule) -> None:
    sigint_handler = signal.getsignal(signal.SIGINT)
    try:
        trainer.fit(module)
    except SystemExit as error:  # On SIGINT, Lightning sets the handler to SIG_IGN and exits.
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, sigint_handler)
        interrupt = KeyboardInterrupt()
        interrupt.add_note("The same command resumes from the last finished epoch.")
        raise interrupt from None
