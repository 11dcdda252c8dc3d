"""The loss functions of a stage, for both model families."""

import torch
from torch import Tensor, nn

from hostlight import equations, kernels
from hostlight.networks.bands import MAX_BAND_COUNT, BandLayout, encode_metadata
from hostlight.networks.model import Model
from hostlight.training.examples import Examples
from hostlight.training.recipe import Stage


def get_trained_networks(model: Model, stage: Stage) -> nn.ModuleList:
    names = ("remover", "estimator") if stage.trains == "both" else (stage.trains,)
    return nn.ModuleList(getattr(model, name) for name in names)


def use_mixed_precision(stage: Stage, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, stage.bfloat16 and device.type == "cuda")


def compute_image_loss(stage: Stage, prediction: Tensor, target: Tensor) -> Tensor:
    """Return the sum of the two L1 terms of Tian et al. (2025), eq. 6."""
    start = equations.window_start(target.shape[-1], stage.window, coded=stage.coded_window)
    window = slice(start, start + stage.window)
    weight = stage.window_weight
    weights = {"image_weight": weight * stage.attention, "window_weight": weight}
    return kernels.window_loss(prediction, target, rows=window, columns=window, **weights)


def build_image_layout(source_id: Tensor) -> BandLayout:
    """Return a layout with one row for each image, which lists the images of its source.

    Its shape does not depend on the number of sources, so the device is not synchronised.
    """
    sorted_ids, order = source_id.sort(stable=True)
    indices = torch.arange(len(source_id), device=source_id.device)
    start, end = (
        torch.searchsorted(sorted_ids, source_id, side=side)[:, None] for side in ("left", "right")
    )
    positions = start + torch.arange(MAX_BAND_COUNT, device=source_id.device)
    return BandLayout(indices, order[positions % len(order)].masked_fill(positions >= end, -1))


def _compute_multi_band_nll(model: Model, stage: Stage, examples: Examples) -> Tensor:
    """Return the weighted mean, per image, of the marginal and the joint NLL."""
    *features, labels = examples.estimator
    source_id, wavelength, pixel_scale, flux_density, psf_error = examples.bands
    layout = build_image_layout(source_id)
    encoded_metadata = encode_metadata(wavelength, pixel_scale, flux_density, psf_error, layout)
    with use_mixed_precision(stage, labels.device):
        outputs = model.estimator(*features, encoded_metadata, *layout)
    marginal, joint = model.estimator.compute_nll(
        outputs.float(), labels, layout, scale_factor=stage.joint_scale_factor
    )
    return marginal.lerp(joint / layout.count_bands()[:, 0], stage.joint_weight).mean()


def compute_supervised_losses(
    model: Model, stage: Stage, examples: Examples
) -> tuple[dict[str, Tensor], Tensor | None]:
    """Return the `image` and `nll` losses of the trained networks, and the remover's output."""
    losses, predicted_host = {}, None
    if examples.remover:
        inputs, target = examples.remover
        with use_mixed_precision(stage, target.device):
            predicted_host = model.remover(inputs)
        losses["image"] = compute_image_loss(stage, predicted_host, target)
    if examples.estimator:
        *features, labels = examples.estimator
        if examples.bands:
            losses["nll"] = _compute_multi_band_nll(model, stage, examples)
        else:
            with use_mixed_precision(stage, labels.device):
                outputs = model.estimator(*features)
            losses["nll"] = equations.mixture_nll(outputs.float(), labels).mean()
    return losses, predicted_host
