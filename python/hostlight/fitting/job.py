"""The job that `fit` runs on each chunk of rows."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hostlight.errors import InputError
from hostlight.execution.allocator import raise_malloc_thresholds
from hostlight.fitting.assessment import Assessment, assess_solution
from hostlight.fitting.batch import Target, TargetBatch
from hostlight.fitting.columns import Columns, ResultBuilder, create_empty_columns
from hostlight.fitting.companions import (
    MAX_COMPANIONS,
    Peak,
    build_peak_companion,
    find_companion_peaks,
    list_clumps,
)
from hostlight.fitting.controls import Controls
from hostlight.fitting.default_recipe import DefaultRecipe
from hostlight.fitting.flags import Flag
from hostlight.fitting.images import render_planes
from hostlight.fitting.posterior import Posterior, estimate_posterior
from hostlight.fitting.registration import register_stamps
from hostlight.fitting.residuals import Residuals
from hostlight.fitting.solver import Solution
from hostlight.fitting.stamps import MIN_PIXELS, Stamp, read_stamp, select_half_width, stack_windows
from hostlight.inference.bands import MISSING_WAVELENGTH_STATUS, sort_bands, validate_positions
from hostlight.io.sources import Sources
from hostlight.io.sources.grouping import iterate_sources
from hostlight.io.sources.reader import ObservationReader
from hostlight.observation import ObservationSpec, Source
from hostlight.results.images import encode_images

CHUNK_SIZE = 512
"""The rows in one call of the job. Each window size in a chunk has a batch's fixed cost."""
_MAX_BUFFERED_PIXELS = 5 * 2**20  # Cutouts are buffered up to this pixel count, then fitted.
_MAX_OFFSET_PIXELS, _MAX_OFFSET_ARCSEC = 12, 3
_FAILURE_MESSAGE = "the fit has no finite solution. Check the image, its variance and its mask."


class _BatchKey(NamedTuple):
    """What the sources of one batch have in common. Tuples have an item for each observation."""

    half_widths: tuple[int, ...]
    companion_count: int
    scene_size: int
    oversamplings: tuple[int, ...]
    has_orientation: bool


@dataclass
class FitJob:
    recipe: DefaultRecipe
    controls: Controls = field(default_factory=Controls)
    from_network: bool = False
    draws: bool = False
    returns_images: bool = False
    cosmology: tuple[float, float] = (70.0, 0.3)
    """The Hubble constant and the matter density."""
    directories: dict[str, Path] = field(default_factory=dict)
    """Output directories, keyed by the path column: `fit_image` or `host_image`."""
    image_names: list[str] = field(default_factory=list)
    reader: ObservationReader = field(default_factory=ObservationReader)

    def get_image_paths(self, row: int) -> list[Path]:
        return [path / f"{self.image_names[row]}.fits" for path in self.directories.values()]

    def __call__(self, sources: Sources) -> Columns:
        raise_malloc_thresholds()
        return _ChunkFitter(self, sources).fit_sources()


class _ChunkFitter:
    """Fits one chunk. A source is refitted when its window grows or it gains a companion."""

    def __init__(self, job: FitJob, sources: Sources) -> None:
        self.job, self.recipe, self.sources = job, job.recipe, sources
        self.rows = {index: row for row, index in enumerate(sources.get_row_indices().tolist())}
        """The position in the chunk of each `row_index`."""
        is_grouped = "source_index" in sources.columns
        self.columns = create_empty_columns(
            len(sources),
            job.recipe,
            kpc=sources.has_field("z"),
            grouped=is_grouped,
            draws=job.draws,
        )
        if is_grouped:
            self.columns["source_index"] = np.array(sources.columns["source_index"], np.int64)
        if job.returns_images:
            self.columns["images"] = np.full(len(sources), b"", object)
        self.posteriors = _measure_posteriors(sources) if job.from_network else {}
        self.pending: defaultdict[_BatchKey, list[Target]] = defaultdict(list)

    def fit_sources(self) -> Columns:
        pixel_count = 0
        for source in iterate_sources(self.sources):
            if stamps := self._read_stamps(source):
                target = self._create_target(stamps)
                widths = [self.recipe.compute_half_width(stamp) for stamp in target.stamps]
                if not self.recipe.is_published:
                    widths = np.maximum(widths[0] * target.registration.scales, 20).tolist()
                self._enqueue_target(target, widths)
                pixel_count += sum(stamp.image.size for stamp in stamps)
            if pixel_count > _MAX_BUFFERED_PIXELS:
                self._fit_pending()
                pixel_count = 0
        self._fit_pending()
        return self.columns

    def _report_failure(self, spec: ObservationSpec, message: object) -> None:
        self.columns["status"][self.rows[spec.row_index]] = str(message)

    def _read_stamp(self, spec: ObservationSpec, min_half_width: int = 0) -> Stamp:
        recipe = self.recipe
        subtract_neighbours = recipe.subtracts_neighbours and not recipe.second_agn
        options = subtract_neighbours, recipe.fits_psf, not recipe.is_published
        return read_stamp(self.job.reader, spec, min_half_width, *options)

    def _read_stamps(self, source: Source) -> list[Stamp]:
        """Return the usable stamps of `source`, with the reference first, and report the others."""
        stamps = []
        for spec in source.observations:
            try:
                self.job.controls.validate_row(spec.row_index)
                stamp = self._read_stamp(spec)
                if len(source.observations) > 1 and stamp.observation.wavelength is None:
                    band = stamp.observation.band or "unnamed"
                    raise InputError(MISSING_WAVELENGTH_STATUS.format(band=band))
                stamps.append(stamp)
            except InputError as error:
                self._report_failure(spec, error)
        if not stamps:
            return []
        try:
            validate_positions(stamps)
            stamps = sort_bands(stamps) if len(stamps) > 1 else stamps
            reference = max(stamps, key=_rank_detection)
            _validate_detection_offset(reference)
        except InputError as error:
            for stamp in stamps:
                self._report_failure(stamp.spec, error)
            return []
        return [reference, *(stamp for stamp in stamps if stamp is not reference)]

    def _create_target(self, stamps: Sequence[Stamp]) -> Target:
        stamps, registration = register_stamps(stamps)
        layout = self.recipe.layout
        target = Target(
            stamps, registration, self.job.controls.resolve_settings(stamps, registration, layout)
        )
        self.recipe.initialise_target(target, [self._get_posterior(stamp) for stamp in stamps])
        target.assign_initial_values(layout)
        return target

    def _get_posterior(self, stamp: Stamp) -> Mapping[str, float]:
        """Return the network's posterior medians, if any, in the units of `stamp`."""
        units = {
            "re": stamp.observation.pixel_scale,
            "host_flux": stamp.noise,
            "agn_flux": stamp.noise,
        }
        row = self.rows[stamp.spec.row_index]
        medians = {name: float(column[row]) for name, column in self.posteriors.items()}
        return {name: value / units.get(name, 1) for name, value in medians.items() if value > 0}

    def _enqueue_target(self, target: Target, widths: Sequence[float]) -> None:
        """Schedule a fit in windows of at least `widths`, reading more pixels if they need them."""
        half_widths, stamps = _select_half_widths(target, widths), list(target.stamps)
        for index, (stamp, half_width) in enumerate(zip(stamps, half_widths, strict=True)):
            if stamp.half_width < min(half_width, stamp.full_half_width):
                # If the larger region is unreadable, fit the current stamp.
                with suppress(InputError):
                    stamps[index] = self._read_stamp(stamp.spec, half_width)
        if any(new is not old for new, old in zip(stamps, target.stamps, strict=True)):
            target = self._create_target(stamps)
        self._add_pending(target, half_widths)

    def _add_pending(self, target: Target, half_widths: tuple[int, ...]) -> None:
        oversamplings = tuple(stamp.psf.oversampling for stamp in target.stamps)
        key = (target.companion_count, target.values.shape[1], oversamplings)
        self.pending[_BatchKey(half_widths, *key, target.registration.has_orientation)].append(
            target
        )

    def _fit_pending(self) -> None:
        while self.pending:
            key = min(self.pending)
            targets = self.pending.pop(key)
            sides = np.multiply(key.oversamplings, 2 * np.array(key.half_widths) + 1)
            batch_size = max(_MAX_BUFFERED_PIXELS // int(np.square(sides).sum()) // 4, 1)
            for start in range(0, len(targets), batch_size):
                self._fit_batch(self._build_batch(key, targets[start : start + batch_size]), key)

    def _build_batch(self, key: _BatchKey, targets: Sequence[Target]) -> TargetBatch:
        layout = replace(self.recipe.layout, companion_count=key.companion_count)
        layout = replace(layout, mode_count=key.scene_size - layout.mode_index)
        pixels = []
        for index, half_width in enumerate(key.half_widths):
            stamps = [target.stamps[index] for target in targets]
            weights = [target.weights[index] for target in targets]
            pixels.append(stack_windows(stamps, weights, half_width, layout.mode_count))
        return TargetBatch(targets, layout, pixels, self.job.controls.term_counts)

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def _fit_batch(self, batch: TargetBatch, key: _BatchKey) -> None:
        recipe = self.recipe
        solution = recipe.fit_batch(batch, np.array([target.values for target in batch.targets]))
        values = batch.reshape_values(solution.values)
        assessment = assess_solution(recipe, batch, solution)
        succeeded = np.isfinite(solution.values).all(1) & (solution.dof >= MIN_PIXELS // 2)
        residuals = Residuals(batch, values)
        peaks: defaultdict[int, list[Peak]] = defaultdict(list)
        excess_flux = np.zeros(batch.shape)
        for residual in residuals.filter_images():
            excess_flux[residual.row, residual.observation] = residual.measure_excess_flux()
            if recipe.fits_companions and key.companion_count < MAX_COMPANIONS:
                peaks[residual.row] += find_companion_peaks(residuals, residual)
        has_host = np.asarray(assessment.has_host.reshape(batch.shape).any(1))
        required = recipe.compute_required_half_widths(batch, values, has_host)
        is_too_small = required > 1.15 * np.array(key.half_widths)
        required, is_cropped = (
            np.where(is_too_small, required, key.half_widths),
            is_too_small.any(1),
        )

        is_final = succeeded.copy()
        for row, target in enumerate(batch.targets):
            if not succeeded[row]:
                for stamp in target.stamps:
                    self._report_failure(stamp.spec, _FAILURE_MESSAGE)
                    self.columns["flags"][self.rows[stamp.spec.row_index]] = Flag.not_converged
            elif peaks[row]:
                is_final[row] = False
                target.add_companion(batch.layout, build_peak_companion(target, peaks[row]))
                self._add_pending(target, key.half_widths)
            elif is_cropped[row] and _select_half_widths(target, required[row]) > key.half_widths:
                is_final[row], target.values = False, values[row]
                self._enqueue_target(target, required[row])
            elif has_host[row] and (clumps := list_clumps(target, values[row], batch.layout)):
                is_final[row], target.values = False, values[row]
                target.remove_clumps(batch.layout, clumps)
                self._add_pending(target, key.half_widths)
        if not len(final := np.flatnonzero(is_final)):
            return
        if not is_final.all():
            batch, solution = batch[final], solution[final]
            assessment = assessment[np.flatnonzero(is_final.repeat(batch.shape[1]))]
        self._store_results(
            batch, solution, assessment, residuals.noise_scales[final], excess_flux[final]
        )

    def _store_results(
        self,
        batch: TargetBatch,
        solution: Solution,
        assessment: Assessment,
        noise_scales: np.ndarray,
        excess_flux: np.ndarray,
    ) -> None:
        recipe, values = self.recipe, batch.reshape_values(solution.values)
        if recipe.full_errors:
            posterior = estimate_posterior(recipe, batch, assessment, noise_scales, values)
        else:
            posterior = Posterior.from_solution(solution, batch, assessment.indices)
        if recipe.fits_psf:
            assessment = assessment.replace_values(posterior.values, batch.layout)
        builder = ResultBuilder(recipe, batch, assessment, posterior, self.job.cosmology)
        results = builder.build_columns(excess_flux.ravel())
        results |= builder.build_draws() if self.job.draws else {}
        rows = [self.rows[stamp.spec.row_index] for stamp in batch.stamps]
        for name in self.columns.keys() & results.keys():
            self.columns[name][rows] = results[name]
        if self.job.directories or self.job.returns_images:
            self._write_images(batch, np.stack([values, posterior.values], 2))

    def _write_images(self, batch: TargetBatch, values: np.ndarray) -> None:
        """Write the images of (n, observations, 2, size) best-fit and reported `values`."""
        for target, scenes in zip(batch.targets, values, strict=True):
            for stamp, weight, scene in zip(target.stamps, target.weights, scenes, strict=True):
                spec, (planes, host) = stamp.spec, render_planes(stamp, weight, scene, batch.layout)
                if self.job.returns_images:
                    cell = encode_images(stamp.observation, host, planes["residual"])
                    self.columns["images"][self.rows[spec.row_index]] = cell
                paths = self.job.get_image_paths(spec.row_index)
                for name, path in zip(self.job.directories, paths, strict=True):
                    content = planes if name == "fit_image" else host
                    self.job.reader.write_images(path, content, spec, stamp.observation, "fit")
                    self.columns[name][self.rows[spec.row_index]] = str(path)


def _select_half_widths(target: Target, widths: Sequence[float]) -> tuple[int, ...]:
    pairs = zip(widths, target.stamps, strict=True)
    return tuple(select_half_width(min(width, stamp.full_half_width)) for width, stamp in pairs)


def _measure_detection_offset(stamp: Stamp) -> float:
    observation, detection = stamp.observation, stamp.detection
    return math.dist((detection.x, detection.y), (observation.x, observation.y))


def _rank_detection(stamp: Stamp) -> tuple[bool, float]:
    """Prefer a detection at the input position, and then the highest signal-to-noise ratio."""
    detection = stamp.detection
    is_centred = _measure_detection_offset(stamp) <= max(3, detection.radius / 2)
    return is_centred and detection.label > 0, detection.snr


def _validate_detection_offset(stamp: Stamp) -> None:
    """Raise if the detection is too far from a given position. Without one, any offset is valid."""
    offset, spec = _measure_detection_offset(stamp), stamp.spec
    limit = _MAX_OFFSET_ARCSEC / stamp.observation.pixel_scale
    has_position = spec.ra is not None or spec.x_pixel is not None
    if has_position and offset > max(_MAX_OFFSET_PIXELS, limit, stamp.detection.radius):
        raise InputError(
            f"its position is blended with another source, {offset:.0f} pixels away. "
            "Check the position, or mask that source."
        )


def _measure_posteriors(sources: Sources) -> Columns:
    from hostlight.inference.measure import measure

    # The rows of a chunk keep their indices in the whole input, and `measure` sorts by them.
    table = measure(replace(sources, row_indices=None), samples=100)
    return {name: np.asarray(table[name]) for name in ("bt", "re", "q", "host_flux", "agn_flux")}
