"""Words and binned values become rows of an embedding table through a salted hash.

So a bundle holds no vocabulary. The salt is public: it hides nothing from one who guesses a word.
"""

import functools

import numpy as np
from cryptography.hazmat.primitives import hashes, hmac
from numpy.typing import NDArray

from veilmul_common.attention.recipe import Recipe

Ids = NDArray[np.int32]

WORD_FEATURES = 16
BIN_LEVELS = 5

_Z_RANGE = 4.0


class Hasher:
    """A map from words and binned values to rows of an embedding table."""

    def __init__(self, recipe: Recipe) -> None:
        self._keyed = hmac.HMAC(bytes.fromhex(recipe.salt), hashes.SHA256())
        self._buckets = recipe.buckets
        self._word = functools.lru_cache(1 << 16)(self._hash_word)

    def words(self, words: list[str]) -> Ids:
        """Words × WORD_FEATURES. No feature spans two words, or a mark could not remove one."""
        return np.array([*map(self._word, words)], np.int32).reshape(-1, WORD_FEATURES)

    def bin_paths(self, column: int) -> Ids:
        """For each finest bin, the nodes above it in a binary tree: near values share most."""
        levels = range(BIN_LEVELS)
        paths = [
            [self._bucket(f"bin {column} {level} {leaf >> level}") for level in levels]
            for leaf in range(1 << BIN_LEVELS)
        ]
        return np.array(paths, np.int32)

    def _hash_word(self, word: str) -> Ids:
        # Pieces let a misspelt or unseen word share features with its relatives.
        edged = f"<{word[:WORD_FEATURES]}>"
        pieces = [edged[at : at + n] for n in (4, 3) for at in range(len(edged) - n + 1)]
        features = [f"word {word}", f"stem {word[:5]}", *(f"piece {piece}" for piece in pieces)]
        return np.resize([*map(self._bucket, features[:WORD_FEATURES])], WORD_FEATURES)

    def _bucket(self, feature: str) -> int:
        digest = self._keyed.copy()
        digest.update(feature.encode(errors="replace"))
        return int.from_bytes(digest.finalize()[:8]) % self._buckets


def finest_bins(z_scores: NDArray[np.float64]) -> NDArray[np.int64]:
    count = 1 << BIN_LEVELS
    scores = np.nan_to_num(z_scores).clip(-_Z_RANGE, _Z_RANGE)  # a hostile scaler can overflow
    return np.minimum((scores / _Z_RANGE + 1) / 2 * count, count - 1).astype(np.int64)
