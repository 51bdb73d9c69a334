"""Bootstrap samples: the rows on which each tree is grown.

A seed below 2**31 draws the same rows as in scikit-learn. A larger seed identifies a sample that
oneDAL drew: its low 31 bits seed oneDAL's generator, and the others hold the stream offset plus 1.
"""

import threading
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state

import onedal_bridge
from mltrainers.array_types import FloatArray, RandomStateLike
from mltrainers.persistence import BOOTSTRAP_SAMPLER_KEYS, State, load_fields, require, save_fields
from mltrainers.tree.integrity import load_array
from mltrainers.user_warnings import warn_caller

MAX_ROWS = 2**30
_SEED_BITS = 31

_thread_state = threading.local()


@dataclass(frozen=True, eq=False)
class BootstrapSampler:
    """Draws ``n_draws`` of ``n_rows`` rows with replacement, in proportion to ``weights``.

    With ``n_draws=0`` there is no bootstrap, and each tree gets every row once.
    """

    n_rows: int
    n_draws: int
    weights: FloatArray | None

    @cached_property
    def cdf(self) -> FloatArray:
        """The cumulative probability of each row; empty without ``weights``."""
        if self.weights is None:
            return np.empty(0)
        cumulative = np.cumsum(self.weights / self.weights.sum())
        return cumulative / cumulative[-1]

    def draw_indices(self, seed: int) -> NDArray[np.int32]:
        """Return a tree's row indices in the order of drawing, with repeats."""
        if not self.n_draws:
            return np.arange(self.n_rows, dtype=np.int32)
        if not is_numpy_seed(seed):
            offset, onedal_seed = divmod(int(seed), 2**_SEED_BITS)
            return onedal_bridge.replay_bootstrap(
                onedal_seed, offset - 1, self.n_rows, self.n_draws
            )
        generator = get_seeded_generator(seed)
        if self.weights is None:
            return generator.randint(0, self.n_rows, self.n_draws, dtype=np.int32)
        uniform = generator.random_sample(self.n_draws)
        return self.cdf.searchsorted(uniform, side="right").astype(np.int32)

    def draw_counts(self, seed: int) -> NDArray[np.int64]:
        """Return the number of times that a tree draws each row."""
        return np.bincount(self.draw_indices(seed), minlength=self.n_rows)

    def draws_like(self, other: BootstrapSampler) -> bool:
        """Return whether a seed draws the same rows with both samplers."""
        has_same_sizes = (self.n_rows, self.n_draws) == (other.n_rows, other.n_draws)
        return has_same_sizes and (not self.n_draws or np.array_equal(self.cdf, other.cdf))

    def to_state(self) -> State:
        """Return the saved record. It omits weights that do not affect the draws."""
        saved = self if self.n_draws else replace(self, weights=None)
        return save_fields(saved, BOOTSTRAP_SAMPLER_KEYS)

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Invert :meth:`to_state`. Raise ``ValueError`` for a record that no fit produces."""
        fields = load_fields(state, BOOTSTRAP_SAMPLER_KEYS)
        for name in ("n_rows", "n_draws"):
            is_valid = isinstance(fields[name], Integral) and 0 <= int(fields[name]) <= MAX_ROWS
            require(is_valid, f"{name} is not an integer from 0 to {MAX_ROWS:,}")
        n_rows, n_draws, weights = int(fields["n_rows"]), int(fields["n_draws"]), fields["weights"]
        require(n_rows or not n_draws, f"n_draws={n_draws}, but n_rows=0")
        if weights is not None:
            weights = load_array(weights, "weights", np.float64)
            require(weights.shape == (n_rows,), f"weights does not have n_rows={n_rows} items")
            with np.errstate(over="ignore"):
                is_distribution = (weights >= 0).all() and 0 < weights.sum() < np.inf
            require(is_distribution, "weights is negative, or its sum is not positive and finite")
        return cls(n_rows, n_draws, weights)


def get_seeded_generator(seed: int) -> np.random.RandomState:
    """Reseed this thread's generator: constructing one takes as long as growing a small tree."""
    if not hasattr(_thread_state, "generator"):
        _thread_state.generator = np.random.RandomState()
    _thread_state.generator.seed(seed)
    return _thread_state.generator


def make_sampler(
    n_rows: int, weights: FloatArray | None, bootstrap: bool, max_samples: float | None
) -> BootstrapSampler:
    """Resolve a forest's ``bootstrap`` and ``max_samples``."""
    n_draws = count_draws(n_rows, weights, bootstrap, max_samples)
    check_row_count(max(n_rows, n_draws))
    # The model keeps the weights, so it must not share them with the caller.
    return BootstrapSampler(n_rows, n_draws, None if weights is None else weights.copy())


def check_row_count(count: int) -> None:
    """Raise ``ValueError`` if a number of rows or draws exceeds ``MAX_ROWS``."""
    if count > MAX_ROWS:
        raise ValueError(
            f"A forest takes at most {MAX_ROWS:,} rows, and as many draws per tree; got {count:,}."
        )


def count_draws(
    n_rows: int, weights: FloatArray | None, bootstrap: bool, max_samples: float | None
) -> int:
    """Return the draws per tree; 0 without ``bootstrap``. Only the sum of ``weights`` is used."""
    if not bootstrap and max_samples is not None:
        raise ValueError(  # scikit-learn's message.
            "`max_sample` cannot be set if `bootstrap=False`. "
            "Either switch to `bootstrap=True` or set `max_sample=None`."
        )
    if max_samples is None:
        return n_rows if bootstrap else 0
    if isinstance(max_samples, Integral):
        return int(max_samples)
    total = n_rows if weights is None else weights.sum()
    n_draws = max(int(max_samples * total), 1)
    if n_draws < max(10, n_rows ** (1 / 3)):
        quantity = "the number of samples" if weights is None else "the total sum of sample weights"
        warn_caller(
            f"Using the fractional value {max_samples=} when {quantity} is {total} results in a "
            f"low number ({n_draws}) of bootstrap samples. Pass a count as `max_samples` instead."
        )
    return n_draws


def draw_seeds(random_state: RandomStateLike, n_trees: int) -> NDArray[np.int64]:
    """Return one seed per tree. The seeds of a smaller forest are a prefix of a larger one's."""
    generator = check_random_state(random_state)
    return generator.randint(np.iinfo(np.int32).max, size=n_trees).astype(np.int64)


def is_numpy_seed(seed: int) -> bool:
    """Return whether NumPy's generator, rather than oneDAL's, draws the rows of ``seed``."""
    return seed < 2**_SEED_BITS


def pack_onedal_seeds(seed: int, stream_offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the seeds of the bootstrap samples at ``stream_offsets`` of oneDAL's generator."""
    return ((stream_offsets + 1) << _SEED_BITS) + seed
