"""Inference with one model on one batch of frames, on any device."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from hostlight.equations.frames import crop_centre
from hostlight.execution.allocator import raise_malloc_thresholds
from hostlight.families import NetworkInputs, get_family
from hostlight.imaging.photometry import compute_flux_scale, measure_centroids
from hostlight.inference import summary
from hostlight.inference.flags import Flag, compute_image_flags, compute_result_flags
from hostlight.networks.bands import BandLayout, build_band_layout, encode_metadata
from hostlight.networks.card import Card
from hostlight.networks.compact import fold_normalisations
from hostlight.networks.labels import decode_labels
from hostlight.networks.model import Model
from hostlight.networks.native_layers import use_native_layers
from hostlight.psf.model import SURVEY_PSF_ERROR
from hostlight.psf.traits import measure_psf_traits

_MIN_VALID_PIXELS = 15**2
_DEFAULT_PSF_ERROR_RANGE = (0.005, 0.2)  # For a card with no `psf_error` range.


class Frames(NamedTuple):
    """A batch of images of the model's frame size, with each target near the central pixel."""

    image: Tensor
    """(n, frame, frame), NaN where masked."""
    psf: Tensor
    """(n, p, p), zero where there is none."""
    zero_point: Tensor
    pixel_scale: Tensor
    """Arcseconds per pixel, after binning."""
    binning: Tensor
    wavelength: Tensor | None = None
    """In micrometres. Only sources with several images need it."""
    psf_error: Tensor | None = None
    """The rms fractional error of the PSF's width. NaN or None means `SURVEY_PSF_ERROR`."""
    first_psf_rows: Tensor | None = None
    """The first image with the same PSF as each, so that a shared PSF is analysed once."""


class BatchResult(NamedTuple):
    """The output of `Pipeline`, in the units of its `Frames`."""

    summaries: dict[str, np.ndarray]
    """(n, 8) for each quantity."""
    values: dict[str, np.ndarray]
    """(n,) each: detections, flags, the sky, and the centroid's offset from the central pixel."""
    draws: dict[str, np.ndarray]
    """(n, samples) for each quantity and for the prior's density. Empty unless requested."""
    agn: Tensor | None
    """(n, side, side) the image minus the recovered host, or None unless requested.

    A joint model's is per unit of AGN flux, and is None if every frame has a PSF.
    """


def compute_random_keys(image: Tensor) -> Tensor:
    """Return (n,) keys for the objects' random numbers, from the noise in `image`.

    Each bit compares two pixels on opposite sides of the target. Draws are thus independent between
    objects, yet do not depend on their names, order, flux unit, sky level or file format.
    """
    core = crop_centre(image, 23)
    is_brighter = (core[:, :16, :5:4] > core.flip(1, 2)[:, :16, :5:4]).flatten(1)
    return (is_brighter * 2 ** torch.arange(32, device=image.device)).sum(1)


def has_prior_density(card: Card) -> bool:
    """Return whether the model predicts every quantity of the prior that its card stores.

    That prior is a density over fluxes in units of the sky rms.
    """
    has_all_labels = {"bt", "re", "q"} <= set(card.labels) and len(card.labels) >= 5
    is_relative = not get_family(card.family).uses_absolute_flux
    return has_all_labels and is_relative and "prior" in card.recipe


def _convert_to_numpy(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def _disable_tf32() -> AbstractContextManager[None]:
    """TF32, which convolutions on a GPU use by default, would make results depend on the batch."""
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


def _build_band_inputs(
    frames: Frames, flux_unit: Tensor, psf_error: Tensor, layout: BandLayout
) -> tuple[Tensor, ...]:
    """Return the further arguments of an estimator with layers across bands."""
    wavelength = frames.wavelength
    wavelength = torch.full_like(flux_unit, math.nan) if wavelength is None else wavelength
    flux_density = flux_unit * compute_flux_scale(frames.zero_point.double(), 27.0)
    values = wavelength, frames.pixel_scale, flux_density.float(), psf_error.nan_to_num(0).float()
    return encode_metadata(*values, layout), *layout


def _describe_psfs(frames: Frames, needs_centroid: bool) -> dict[str, Tensor]:
    """Return `measure_psf_traits` of each image's PSF, and optionally its `centroid`."""
    psfs, indices = frames.psf, slice(None)
    if frames.first_psf_rows is not None and psfs.is_cpu:  # On a GPU `unique` would synchronise.
        rows, indices = frames.first_psf_rows.unique(return_inverse=True)
        psfs = psfs.index_select(0, rows)
    traits = measure_psf_traits(psfs)
    if needs_centroid:
        traits["centroid"] = measure_centroids(psfs)
    return {name: values[indices] for name, values in traits.items()}


class Pipeline:
    """Modifies `model` in place for fast inference, after which it cannot be trained."""

    def __init__(self, model: Model, samples: int, seed: int, device: torch.device) -> None:
        fold_normalisations(model.eval())
        self.model = model.requires_grad_(False).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if device.type == "cpu":
            use_native_layers(model)
            raise_malloc_thresholds()
        self.card, self.samples, self.seed, self.device = model.card, samples, seed, device
        self.family = get_family(model.card.family)
        self.is_joint = model.card.is_joint

    @torch.inference_mode()
    def __call__(
        self,
        frames: Frames,
        band_counts: Sequence[int] | None = None,
        *,
        hosts: bool = False,
        draws: bool = False,
    ) -> BatchResult:
        """Measure `frames`, of which source i has the next `band_counts[i]`, or by default one.

        A source's frames must be in order of wavelength: the prior holds in its middle band.
        """
        card = self.card
        frames = Frames._make(field if field is None else field.to(self.device) for field in frames)
        image, psf, zero_point, pixel_scale, binning, *_ = frames
        counts = (
            torch.tensor(band_counts) if band_counts else torch.ones(len(image), dtype=torch.long)
        )
        layout = BandLayout._make(field.to(self.device) for field in build_band_layout(counts))
        flux_scale = torch.ones_like(zero_point)
        if card.zero_point is not None:
            flux_scale = compute_flux_scale(zero_point, card.zero_point)
            image = image * flux_scale[:, None, None]
        inputs = self.family.prepare_inputs(card, image, psf)
        photometry = inputs.photometry
        psf_error, exceeds_psf_error = self._clip_psf_error(frames)
        arguments = inputs.flux_unit / flux_scale, psf_error, layout
        band_inputs = _build_band_inputs(frames, *arguments) if self.is_joint else ()

        with _disable_tf32():
            requires_remover = (hosts and not self.is_joint) or self.model.estimator.sees_host
            removed = self.model.remover(inputs.remover_input) if requires_remover else None
            keys = compute_random_keys(image)
            posterior = self._sample_posterior(inputs, removed, band_inputs, keys)
        summaries = summary.summarise_draws(posterior)

        traits = _describe_psfs(frames, hosts)
        flags = compute_image_flags(card, photometry, traits, pixel_scale / binning, binning > 1)
        flags[Flag.psf_out_of_range] |= exceeds_psf_error
        has_source = ~flags[Flag.no_source]
        no_psf = flags.get(Flag.no_psf, False)
        band_count = layout.count_bands()[layout.source_index, 0]
        detections = summary.detect_components(
            summaries["agn_fraction"], no_psf, self.is_joint, band_count
        )
        has_agn, has_host = (detected & has_source for detected in detections)
        flags |= compute_result_flags(card, inputs, summaries, has_host, flags)
        reference_images = layout.get_reference_images()[layout.source_index]
        values = {
            "band_count": band_count,
            "is_reference": reference_images == torch.arange(len(image), device=self.device),
            "psf_error": psf_error,
            "agn_detected": has_agn,
            "host_detected": has_host,
            "flags": torch.stack([int(flag) * mask for flag, mask in flags.items()]).sum(0),
            "psf_fwhm": traits["psf_fwhm"] * pixel_scale,
            "sky": photometry.sky / flux_scale,
            "sky_rms": photometry.rms / flux_scale,
            "x": photometry.centre[:, 0],
            "y": photometry.centre[:, 1],
            "usable": (photometry.rms > 0)
            & (photometry.valid_count >= _MIN_VALID_PIXELS)
            & (photometry.growth.sum(1) + photometry.point_flux + inputs.flux_unit).isfinite(),
            "has_source": has_source,
            "psf_pixels": traits["psf_fwhm"],
            "re_pixels": torch.where(has_host, summaries["re"][:, 0], math.nan),
        }
        units = inputs.flux_unit / flux_scale, zero_point, pixel_scale
        output_draws = summary.convert_units(posterior, *units) if draws else {}
        if draws and has_prior_density(card):
            density = self._compute_prior_density(inputs, posterior, pixel_scale)
            output_draws["prior"] = density[reference_images]
        agn = None
        if hosts:
            values["psf_x"], values["psf_y"] = (photometry.centre - traits["centroid"]).T
        # A joint model's AGN is the estimated flux times the PSF, where there is one.
        if hosts and self.is_joint and flags[Flag.no_psf].any():
            with _disable_tf32():
                flux = summaries["agn_flux"][:, 0]
                agn = photometry.measure_agn_profile(self.model.remover, flux).cpu()
        elif hosts and not self.is_joint and removed is not None:
            agn = ((image - inputs.build_host_image(removed)) / flux_scale[:, None, None]).cpu()
        summaries = summary.mask_undetected_shapes(summaries, has_host)
        outputs = summary.convert_units(summaries, *units), values, output_draws
        return BatchResult._make([*map(_convert_to_numpy, outputs), agn])

    def _clip_psf_error(self, frames: Frames) -> tuple[Tensor, Tensor]:
        """Return the estimator's `psf_error`, NaN if unused, and whether the stated is larger."""
        stated = frames.psf_error
        stated = torch.full_like(frames.zero_point, math.nan) if stated is None else stated
        is_used = (frames.psf.flatten(1).amax(1) > 0) & self.is_joint
        stated = torch.where(is_used, stated.nan_to_num(SURVEY_PSF_ERROR), math.nan)
        clipped = stated.clamp(*self.card.ranges.get("psf_error", _DEFAULT_PSF_ERROR_RANGE))
        return clipped, stated > clipped

    def _sample_posterior(
        self,
        inputs: NetworkInputs,
        removed: Tensor | None,
        band_inputs: tuple[Tensor, ...],
        keys: Tensor,
    ) -> dict[str, Tensor]:
        """Return draws of every quantity, with fluxes in `inputs.flux_unit`."""
        estimator = self.model.estimator
        arguments = inputs.build_estimator_inputs(removed if estimator.sees_host else None)
        arguments += band_inputs
        draws = estimator.sample(*arguments, keys=keys, samples=self.samples, seed=self.seed)
        labels = decode_labels(self.card, draws)
        return summary.add_derived_quantities(inputs.measure_point_estimates(removed) | labels)

    def _compute_prior_density(
        self, inputs: NetworkInputs, draws: dict[str, Tensor], pixel_scale: Tensor
    ) -> Tensor:
        # Imported here, since importing the simulator would add 0.1 s to every start-up.
        from hostlight.simulation.compact import population
        from hostlight.simulation.compact.prior import Population

        # A network smooths the steps of its prior. Its card may store the histograms that result.
        recipe = self.card.recipe
        fields = recipe["prior"].get("population", {}) | recipe.get("learned_population", {})
        prior = msgspec.convert(fields, Population)
        flux_over_rms = (inputs.flux_unit / inputs.photometry.rms)[:, None]
        fluxes = {name: draws[name] * flux_over_rms for name in ("host_flux", "agn_flux")}
        return population.compute_prior_density(prior, draws | fluxes, pixel_scale[:, None])
