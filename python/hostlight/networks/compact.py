"""The compact family: networks small enough to take under a millisecond on one core."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from hostlight.equations import mixture_nll, mixture_size
from hostlight.equations.joint_mixture import (
    compute_band_terms,
    compute_block_sizes,
    integrate_latent,
    unpack_band_mixture,
)
from hostlight.kernels.sampling import sample_head, sample_joint_head
from hostlight.networks.bands import METADATA_COUNT, BandAttention, BandLayout

_CHANNEL_COUNT, _WIDE_CHANNEL_COUNT, _SCALAR_COUNT = 7, 2, 34
FRAME, REMOVER_SIDE, CORE_SIDE, WIDE_SIDE = 96, 48, 32, 48
HEAD_WIDTH = 256
_MAX_BAND_LAYERS = 64


class _Conv(nn.Sequential):
    """A 3 x 3 convolution or, given `patch`, one over patches that do not overlap."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1, patch: int = 0):
        geometry = (patch, patch, 0) if patch else (3, stride, 1)
        convolution = nn.Conv2d(in_channels, out_channels, *geometry, bias=False)
        super().__init__(convolution, nn.BatchNorm2d(out_channels), nn.SiLU(inplace=True))


class _Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


def _build_residual_block(width: int) -> _Residual:
    return _Residual(_Conv(width, width), _Conv(width, width))


def _use_channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def fold_normalisations(network: nn.Module) -> None:
    """Merge each batch normalisation into its convolution. The network can no longer train."""
    for layer in list(network.modules()):
        if isinstance(layer, _Conv):
            layer[0], layer[1] = fuse_conv_bn_eval(layer[0], layer[1]), nn.Identity()  # type: ignore[arg-type, type-var]


class CompactRemover(nn.Module):
    """A U-Net that predicts the stretched host as the stretched image minus a correction."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        width1, width2, width3 = 2 * width, 4 * width, 6 * width
        upsample = partial(nn.ConvTranspose2d, kernel_size=2, stride=2)
        self.fine = nn.Sequential(_Conv(_CHANNEL_COUNT, width1, patch=2), _Conv(width1, width1))
        self.middle = nn.Sequential(_Conv(width1, width2, 2), _Conv(width2, width2))
        self.coarse = nn.Sequential(
            _Conv(width2, width3, 2), _build_residual_block(width3), upsample(width3, width2)
        )
        self.middle_out = nn.Sequential(_Conv(width2, width2), upsample(width2, width1))
        self.fine_out = nn.Sequential(_Conv(width1, width1), upsample(width1, 1))

    def forward(self, channels: Tensor) -> Tensor:
        """(n, 7, 48, 48), the stretched image first, to (n, 1, 48, 48)."""
        fine = self.fine(_use_channels_last(channels))
        middle = self.middle(fine)
        fine = fine + self.middle_out(middle + self.coarse(middle))
        return channels[:, :1] - self.fine_out(fine)


class CompactEstimator(nn.Module):
    """Predicts a mixture of full-covariance Gaussians over the labels.

    Its only dropout comes before the last layer, so the rest runs once however many Monte Carlo
    passes are made. `sees_host` adds the recovered host to its inputs, as in Tian et al. (2025).

    With `band_layers`, that many attention layers of width `band_width` mix the images of a source,
    and the mixture is joint over its bands, which share a latent vector of length `rank`. The
    inputs then end with `metadata`, `source_index` and `image_table` (`hostlight.networks.bands`).
    Without them, each image is independent.
    """

    def __init__(
        self,
        labels: int,
        width: int = 16,
        components: int = 6,
        dropout: float = 2e-4,
        sees_host: bool = False,
        band_layers: int = 0,
        band_width: int = 192,
        rank: int = 6,
    ) -> None:
        super().__init__()
        if not 0 <= band_layers <= _MAX_BAND_LAYERS:
            raise ValueError(f"band_layers is {band_layers}; expected 0 to {_MAX_BAND_LAYERS}")
        self.labels, self.sees_host = labels, sees_host
        self.is_joint, self.rank = band_layers > 0, rank
        width1, width2, width3, hidden = 2 * width, 3 * width, 4 * width, 24 * width
        self.core = nn.Sequential(
            _Conv(_CHANNEL_COUNT + sees_host, width1, patch=2),
            _Conv(width1, width1),
            _Conv(width1, width2, 2),
            _build_residual_block(width2),
            _Conv(width2, width3, 2),
            _build_residual_block(width3),
            nn.Flatten(),
        )
        self.wide = nn.Sequential(
            _Conv(_WIDE_CHANNEL_COUNT, width1, patch=4),
            _Conv(width1, width1),
            _Conv(width1, width2, 2),
            _Conv(width2, width2),
            _Conv(width2, width3, 2),
            nn.Flatten(),
        )
        self.merge = nn.Linear(width3 * ((CORE_SIDE // 8) ** 2 + (WIDE_SIDE // 16) ** 2), hidden)
        self.scalars = nn.Sequential(
            nn.Linear(_SCALAR_COUNT, hidden), nn.SiLU(), nn.Linear(hidden, hidden)
        )
        self.hidden = nn.Sequential(
            _Residual(nn.SiLU(), nn.Linear(hidden, hidden), nn.SiLU(), nn.Linear(hidden, hidden)),
            nn.Linear(band_width if self.is_joint else hidden, HEAD_WIDTH),
            nn.SiLU(),
        )
        self.dropout = nn.Dropout(dropout)
        if not self.is_joint:
            self.out = nn.Linear(HEAD_WIDTH, mixture_size(labels, components))
            return
        self.out = nn.Linear(HEAD_WIDTH, components * sum(compute_block_sizes(labels, rank)))
        if not self.out.weight.is_meta:  # Arithmetic on meta tensors imports torch's compiler.
            self.out.weight.data *= 0.1
        self.embedding = nn.Linear(hidden, band_width)
        self.metadata = nn.Sequential(
            nn.Linear(METADATA_COUNT, band_width), nn.SiLU(), nn.Linear(band_width, band_width)
        )
        self.layers = nn.ModuleList(BandAttention(band_width) for _ in range(band_layers))

    def encode_images(self, core: Tensor, wide: Tensor, scalars: Tensor) -> Tensor:
        """Return each image's float32 encoding, which does not depend on the other images."""
        branch_outputs = self.core(_use_channels_last(core)), self.wide(_use_channels_last(wide))
        merged = self.merge(torch.cat(branch_outputs, 1))
        # bfloat16 is too coarse for the narrowest posteriors.
        with torch.autocast(merged.device.type, enabled=False):
            return self.hidden[0](merged.float() + self.scalars(scalars))

    def mix_bands(self, encoding: Tensor, *band_inputs: Tensor) -> Tensor:
        """Convert the output of `encode_images` to the (n, 256) input of the dropout layer."""
        _, head, activation = self.hidden
        with torch.autocast(encoding.device.type, enabled=False):
            if self.is_joint:
                metadata, source_index, image_table = band_inputs
                encoding = self.embedding(encoding) + self.metadata(metadata)
                band_images = image_table[source_index]
                for layer in self.layers:
                    encoding = layer(encoding, band_images)
            return activation(head(encoding))

    def compute_features(
        self, core: Tensor, wide: Tensor, scalars: Tensor, *band_inputs: Tensor
    ) -> Tensor:
        """Return the (n, 256) input of the dropout layer, always in float32."""
        return self.mix_bands(self.encode_images(core, wide, scalars), *band_inputs)

    def forward(self, core: Tensor, wide: Tensor, scalars: Tensor, *band_inputs: Tensor) -> Tensor:
        features = self.compute_features(core, wide, scalars, *band_inputs)
        with torch.autocast(features.device.type, enabled=False):
            return self.out(self.dropout(features))

    def compute_nll(
        self,
        outputs: Tensor,
        labels: Tensor,
        layout: BandLayout,
        is_valid: Tensor | None = None,
        scale_factor: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        """Return each image's marginal NLL and each source's joint NLL, from `forward`'s outputs.

        An image whose `is_valid` is False has a marginal NLL of 0, and its labels, which must be
        finite, are marginalised out of the joint NLL. The joint NLL of several images multiplies
        each band's own scale by `scale_factor`.
        """
        weight = torch.ones_like(labels[:, 0]) if is_valid is None else is_valid.to(labels.dtype)
        if not self.is_joint:
            marginal = mixture_nll(outputs, labels) * weight
            return marginal, layout.sum_bands(marginal)
        mixture = unpack_band_mixture(outputs, self.labels, self.rank)
        gram, log_normaliser = compute_band_terms(mixture, labels)
        gram, log_normaliser = gram * weight[:, None, None, None], log_normaliser * weight[:, None]
        valid_count = layout.sum_bands(weight.double())[:, None]
        log_factor = math.log(scale_factor) * (valid_count > 1).double()
        joint_gram = layout.sum_bands(gram) * (-2 * log_factor).exp()[..., None, None]
        joint_normaliser = layout.sum_bands(log_normaliser) + self.labels * valid_count * log_factor
        nll = integrate_latent(
            torch.cat([gram, joint_gram]), torch.cat([log_normaliser, joint_normaliser])
        )
        log_weight = layout.average_bands(mixture.logit).log_softmax(1)
        log_weight = torch.cat([log_weight[layout.source_index], log_weight])
        nll = -(log_weight - nll.to(outputs.dtype)).logsumexp(1)
        return nll[: len(labels)] * weight, nll[len(labels) :]

    def sample(self, *inputs: Tensor, keys: Tensor, samples: int, seed: int) -> Tensor:
        """Return (n, labels, samples): one draw from each dropout pass.

        With `band_layers`, draw k of a source's images is one joint draw.
        """
        layer = self.compute_features(*inputs), self.out.weight, self.out.bias
        options: dict[str, Any] = {"samples": samples, "rate": self.dropout.p, "seed": seed}
        if not self.is_joint:
            return sample_head(*layer, keys, labels=self.labels, **options)
        image_table = inputs[-1]
        return sample_joint_head(
            *layer, keys, image_table, labels=self.labels, rank=self.rank, **options
        )
