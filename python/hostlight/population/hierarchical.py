"""The posterior of a population's distribution, from its members' draws and their prior density.

The distribution is a log-linear model on a grid: a product of histograms, one for each axis, and of
a factor exp(k x y) for some pairs of standardised coordinates x and y, which correlates them. A
member's likelihood is the mean over its draws of the population's density divided by the prior's
(Hogg, Myers & Bovy 2010). The logarithms of a histogram's densities have a Gaussian prior with
an exponential covariance, which allows the steps and spikes that a smoother one would spread into
other bins. They and each k are sampled by Hamiltonian Monte Carlo.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg, optimize, sparse

_LOG_DENSITY_SCATTER, _CORRELATION_BINS = 1.5, 3.0
_CURVATURE_SCATTER = 1.0  # The prior's rms of the coefficient of x², which lets tails fall steeply.
_INTERACTION_SCATTER = 1.0  # The prior's rms of k.
_MAX_DEVIATIONS = 3.0  # Limits the effect of a correlation on a distribution's tails.
_MIN_LOGIT = -50.0  # Keeps every likelihood and its inverse finite in float32.
_LEAPFROG_STEPS, _WARMUP_COUNT = 6, 30
_SAMPLE_RANGE = (100, 400)
_ELEMENT_BUDGET = 2e9  # Non-zero likelihood terms times samples: a large sample needs fewer.


@dataclass(frozen=True, eq=False)
class HistogramGrid:
    """The cells of a product of histograms."""

    edges: Sequence[np.ndarray]
    correlated_axes: Collection[tuple[int, int]]
    """The pairs of axis indices, each in increasing order, that may be correlated."""
    unbounded_axes: Collection[int]
    """The indices of the axes whose distributions have tails, unlike a ratio's."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(edges) - 1 for edges in self.edges)

    def locate_draws(
        self, draws: Sequence[np.ndarray], prior: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each draw's flat cell index, and its weight: 1 / (cell volume x `prior` density).

        A draw outside the grid has weight 0.
        """
        cells, weights = np.zeros(prior.shape, np.int32), np.where(prior > 0, prior, np.inf) ** -1
        for edges, values in zip(self.edges, draws, strict=True):
            indices = np.searchsorted(np.asarray(edges[1:-1], np.float32), values, "right")
            cells = cells * (len(edges) - 1) + indices.astype(np.int32)
            weights *= np.asarray(1 / np.diff(edges), np.float32)[indices] * (
                (edges[0] <= values) & (values <= edges[-1])
            )
        return cells, weights

    def build_likelihoods(self, cells: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
        """Return (members, cells), proportional to each member's likelihood of each cell."""
        member_count, sample_count = cells.shape
        weights = weights / np.maximum(weights.sum(1, keepdims=True), 1e-30)
        row_starts = np.arange(member_count + 1, dtype=np.int32) * sample_count
        shape = member_count, int(np.prod(self.shape))
        matrix = sparse.csr_array((weights.ravel(), cells.flatten(), row_starts), shape)
        matrix.sum_duplicates()
        return matrix.copy()  # The copy releases the memory of the duplicates.


def sum_other_axes(values: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Return the sum of `values` over every axis that is not in `axes`."""
    return values.sum(tuple(set(range(values.ndim)) - set(axes)))


def compute_moments(edges: np.ndarray, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance of the (..., bins) histograms `fractions`."""
    centres = (edges[1:] + edges[:-1]) / 2
    mean = fractions @ centres
    squares = (centres - mean[..., None]) ** 2 + np.diff(edges) ** 2 / 12
    return mean, (fractions * squares).sum(-1)


def _standardise_centres(edges: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return the bins' centres in standard deviations from the mean of `fractions`."""
    mean, variance = compute_moments(edges, fractions)
    deviations = ((edges[1:] + edges[:-1]) / 2 - mean) / np.sqrt(variance)
    return deviations.clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS).astype(np.float32)


class _Posterior:
    """The negative log posterior of the whitened coefficients of the cells' log probabilities.

    Each axis has a coefficient for each of its bins, and one for the product of its coordinate with
    that of each later axis. Sums over cells take one axis at a time, so that only the first axis
    costs a pass over the whole grid.
    """

    def __init__(self, grid: HistogramGrid, likelihoods: sparse.csr_array) -> None:
        self._likelihoods, self._transposed = likelihoods, likelihoods.T
        stacked = likelihoods.sum(0).reshape(grid.shape) / likelihoods.shape[0]
        self._coordinates = [
            _standardise_centres(edges, sum_other_axes(stacked, [axis]))
            for axis, edges in enumerate(grid.edges)
        ]
        # For each axis, (later axes, their cells): the coordinates of those cells.
        self._later_coordinates = [
            np.array(np.meshgrid(*later, indexing="ij")).reshape(len(later), -1)
            if (later := self._coordinates[axis + 1 :])
            else np.zeros((0, 1))
            for axis in range(len(grid.shape))
        ]
        means, factors = [], []
        for axis, edges in enumerate(grid.edges):
            bin_indices = np.arange(len(edges) - 1)
            correlation = linalg.toeplitz(np.exp(-bin_indices / _CORRELATION_BINS))
            squares = self._coordinates[axis] ** 2 * (axis in grid.unbounded_axes)
            covariance = _LOG_DENSITY_SCATTER**2 * correlation
            covariance += _CURVATURE_SCATTER**2 * np.outer(squares, squares)
            factors.append(np.linalg.cholesky(covariance))
            later_axes = range(axis + 1, len(grid.shape))
            is_free = [(axis, later) in grid.correlated_axes for later in later_axes]
            factors.append(_INTERACTION_SCATTER * np.eye(len(later_axes))[:, is_free])
            means += [np.log(np.diff(edges)), np.zeros(len(later_axes))]
        self._prior_mean, self._prior_factor = np.concatenate(means), linalg.block_diag(*factors)
        self._splits = np.cumsum([len(mean) for mean in means])[:-1]
        self.parameter_count = self._prior_factor.shape[1]

    def compute_probabilities(self, parameters: np.ndarray) -> np.ndarray:
        """Return the flat probabilities of the cells."""
        blocks = np.split(self._prior_mean + self._prior_factor @ parameters, self._splits)
        logits = np.zeros(1, np.float32)
        for axis, coordinates in reversed(list(enumerate(self._coordinates))):
            slopes = blocks[2 * axis + 1] @ self._later_coordinates[axis]
            rows = np.array([blocks[2 * axis], coordinates, np.ones(len(coordinates))], np.float32)
            logits = (rows.T @ np.array([np.ones_like(logits), slopes, logits], np.float32)).ravel()
        logits -= logits.max()
        densities = np.exp(logits.clip(_MIN_LOGIT, out=logits), out=logits)
        return np.divide(densities, densities.sum(), out=densities)

    def _sum_features(self, cell_values: np.ndarray) -> np.ndarray:
        """Multiply flat `cell_values` by the Jacobian of the logits in the coefficients."""
        blocks = []
        for coordinates, later in zip(self._coordinates, self._later_coordinates, strict=True):
            cell_values = cell_values.reshape(len(coordinates), -1)
            blocks += [cell_values.sum(1), later @ (coordinates @ cell_values)]
            cell_values = cell_values.sum(0)
        return np.concatenate(blocks)

    def evaluate_energy(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the energy and its gradient."""
        probabilities = self.compute_probabilities(parameters)
        evidence = self._likelihoods @ probabilities
        excess_counts = probabilities * (self._transposed @ (1 / evidence) - len(evidence))
        energy = parameters @ parameters / 2 - np.log(evidence).sum(dtype=float)
        return energy, parameters - self._prior_factor.T @ self._sum_features(excess_counts)

    def estimate_precision(self, parameters: np.ndarray) -> np.ndarray:
        """Approximate the Hessian of the energy by the members' outer products of scores."""
        probabilities = self.compute_probabilities(parameters)
        shape, columns = [len(coordinates) for coordinates in self._coordinates], []
        for axis, later in enumerate(self._later_coordinates):
            bin_indices, later_indices = np.indices((shape[axis], later.shape[1])).reshape(2, -1)
            products = self._coordinates[axis][bin_indices] * later[:, later_indices]
            features = np.hstack([np.eye(shape[axis])[bin_indices], products.T])
            columns.append(np.tile(features, (math.prod(shape[:axis]), 1)))
        weighted = probabilities[:, None] * np.hstack(columns, dtype=np.float32)
        expectations = self._likelihoods @ weighted / (self._likelihoods @ probabilities)[:, None]
        scores = (expectations - weighted.sum(0)) @ self._prior_factor
        return np.eye(len(parameters)) + scores.T @ scores


def sample_population(
    grid: HistogramGrid, likelihoods: sparse.csr_array, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield posterior draws of the cells' probabilities, in the shape of `grid`."""
    posterior = _Posterior(grid, likelihoods.astype(np.float32, copy=False))
    centre = np.zeros(posterior.parameter_count)

    def evaluate_whitened(position: np.ndarray) -> tuple[float, np.ndarray]:
        energy, gradient = posterior.evaluate_energy(centre + whitening @ position)
        return energy, whitening.T @ gradient

    # Each pass moves to the mode in coordinates in which the posterior is nearly a unit Gaussian.
    position = np.zeros_like(centre)
    for iteration_limit in (15, 30, 0):
        whitening = np.linalg.cholesky(np.linalg.inv(posterior.estimate_precision(centre)))
        if iteration_limit:
            options = {"maxiter": iteration_limit}
            result = optimize.minimize(
                evaluate_whitened, position, jac=True, method="L-BFGS-B", options=options
            )
            centre = centre + whitening @ result.x

    sample_count = int(np.clip(_ELEMENT_BUDGET / likelihoods.nnz, *_SAMPLE_RANGE))
    (energy, gradient), step_size = evaluate_whitened(position), 0.2
    for iteration in range(_WARMUP_COUNT + sample_count):
        momentum, step = rng.normal(size=len(position)), step_size * rng.uniform(0.5, 1.2)
        proposal, new_gradient, initial_energy = (
            position,
            gradient,
            energy + momentum @ momentum / 2,
        )
        for _ in range(_LEAPFROG_STEPS):
            momentum = momentum - step / 2 * new_gradient
            proposal = proposal + step * momentum
            new_energy, new_gradient = evaluate_whitened(proposal)
            momentum = momentum - step / 2 * new_gradient
        acceptance = np.exp(np.minimum(initial_energy - new_energy - momentum @ momentum / 2, 0))
        if rng.uniform() < acceptance:
            position, energy, gradient = proposal, new_energy, new_gradient
        if iteration < _WARMUP_COUNT:
            step_size = min(step_size * np.exp(np.nan_to_num(acceptance) - 0.8), 0.3)
        else:
            yield posterior.compute_probabilities(centre + whitening @ position).reshape(grid.shape)
