"""The joint mixture's sampler and NLL, against dense multivariate Gaussians."""

import numpy as np
import pytest
import torch
from scipy.linalg import block_diag
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from torch.testing import assert_close

from hostlight.equations.joint_mixture import compute_block_sizes, unpack_band_mixture
from hostlight.kernels.sampling import sample_joint_head, sample_joint_head_reference
from hostlight.networks.bands import build_band_layout
from hostlight.networks.compact import CompactEstimator


def build_arguments(band_counts, labels=5, rank=6, components=8, device="cpu"):
    torch.manual_seed(0)
    image_count = sum(band_counts)
    output_count = components * sum(compute_block_sizes(labels, rank))
    layer = torch.randn(image_count, 40), torch.randn(output_count, 40) / 12
    keys = torch.randint(2**32, (image_count,))
    image_table = build_band_layout(torch.tensor(band_counts)).image_table
    tensors = *layer, torch.randn(output_count) / 4, keys, image_table
    return [tensor.to(device) for tensor in tensors], {"labels": labels, "rank": rank, "seed": 3}


def build_dense_mixture(outputs, labels, rank):
    """Return the weights, means and covariances over the concatenated labels of all bands."""
    logit, mean, scale, loading = unpack_band_mixture(outputs.double(), labels, rank)
    covariances = [
        block_diag(*(scale[:, k] @ scale[:, k].mT).numpy())
        + (loading[:, k].flatten(0, 1) @ loading[:, k].flatten(0, 1).T).numpy()
        for k in range(logit.shape[1])
    ]
    return logit.mean(0).softmax(0).numpy(), mean.transpose(0, 1).flatten(1).numpy(), covariances


@pytest.mark.parametrize(
    ("shape", "rate"), [((5, 6, 8), 2e-3), ((5, 6, 8), 0.3), ((1, 1, 1), 0.0), ((16, 3, 2), 0.02)]
)
def test_sample_joint_head_matches_reference(shape, rate, device):
    tensors, options = build_arguments([1, 5, 2, 8], *shape, device=device)
    options |= {"samples": 70, "rate": rate}
    expected = sample_joint_head_reference(*tensors, **options)
    assert_close(sample_joint_head(*tensors, **options), expected, rtol=1e-4, atol=2e-4)


def test_joint_draws_have_mixture_moments_when_band_keys_are_equal():
    (features, weight, bias, keys, image_table), options = build_arguments([3], 2, 2, 3)
    tensors = features, weight, bias, keys * 0, image_table
    draws = sample_joint_head(*tensors, samples=100_000, rate=0, **options).flatten(0, 1).numpy()
    weights, means, covariances = build_dense_mixture(features @ weight.T + bias, 2, 2)
    deviations = means - weights @ means
    expected = np.tensordot(weights, covariances, 1) + deviations.T * weights @ deviations
    np.testing.assert_allclose(draws.mean(1), weights @ means, atol=0.02)
    np.testing.assert_allclose(np.cov(draws), expected, atol=0.03, rtol=0.03)


def test_joint_draws_ignore_other_sources_and_invalid_indices():
    (features, *layer, keys, image_table), options = build_arguments([2, 3])
    options |= {"samples": 100, "rate": 0.01}
    expected = sample_joint_head(features, *layer, keys, image_table, **options)
    features[0] = torch.nan
    draws = sample_joint_head(features, *layer, keys, image_table.flip(0), **options)
    assert draws[:2].isnan().all()
    assert draws[2:].equal(expected[2:])
    invalid_table = torch.tensor([[5, 2], [-1, 3]])
    assert sample_joint_head(features, *layer, keys, invalid_table, **options).isnan().all()


def test_sample_joint_head_rejects_mismatched_rank():
    tensors, options = build_arguments([2])
    with pytest.raises(ValueError, match="408 outputs are not 1 to 32 blocks of 46"):
        sample_joint_head(*tensors, **options | {"rank": 5}, samples=10, rate=0)


def test_sample_joint_head_passes_opcheck():
    (features, weight, _, keys, image_table), _ = build_arguments([2, 1])
    arguments = features, weight, features @ weight.T, keys, image_table, 5, 6, 10, 0.1, 0
    torch.library.opcheck(torch.ops.hostlight.sample_joint_head.default, arguments)


def test_compute_nll_matches_scipy():
    (features, weight, bias, *_), _ = build_arguments([1, 3])
    outputs, labels = features @ weight.T + bias, torch.randn(4, 5)
    estimator = CompactEstimator(5, width=2, components=8, band_layers=1, band_width=8)
    layout = build_band_layout(torch.tensor([1, 3]))
    weights, means, covariances = build_dense_mixture(outputs[1:], 5, 6)

    def compute_expected_nll(part):
        values = labels[1:].flatten().numpy()[part]
        log_densities = [
            multivariate_normal(mean[part], covariance[part, part]).logpdf(values)
            for mean, covariance in zip(means, covariances, strict=True)
        ]
        return pytest.approx(-logsumexp(log_densities, b=weights), rel=1e-4)

    marginal, joint = estimator.compute_nll(outputs, labels, layout)
    assert joint[1].item() == compute_expected_nll(slice(15))
    assert marginal[2].item() == compute_expected_nll(slice(5, 10))
    marginal, joint = estimator.compute_nll(outputs, labels, layout, torch.arange(4) < 3)
    assert joint[1].item() == compute_expected_nll(slice(10))
    assert marginal[3] == 0


def test_scale_factor_widens_only_joint_nll_of_several_images():
    (features, weight, bias, *_), _ = build_arguments([1, 3])
    outputs, labels = features @ weight.T + bias, torch.randn(4, 5)
    estimator = CompactEstimator(5, width=2, components=8, band_layers=1, band_width=8)
    layout = build_band_layout(torch.tensor([1, 3]))
    # Rows 1.3 times larger, with loadings 1.3 times smaller, change only the bands' own scales.
    widened = outputs.clone().view(4, 8, -1)
    widened[..., 6:11] += np.log(1.3)
    widened[..., 21:] /= 1.3

    marginal, joint = estimator.compute_nll(outputs, labels, layout, scale_factor=1.3)
    expected_marginal, unscaled_joint = estimator.compute_nll(outputs, labels, layout)
    widened_joint = estimator.compute_nll(widened.flatten(1), labels, layout)[1]
    assert marginal.equal(expected_marginal) and joint[0] == unscaled_joint[0]
    assert joint[1].item() == pytest.approx(widened_joint[1].item(), rel=2e-3)
    assert joint[1].item() != pytest.approx(unscaled_joint[1].item(), rel=2e-2)
