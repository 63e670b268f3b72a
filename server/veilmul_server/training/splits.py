"""Which rows a model learns from, and which it is judged on."""

from collections.abc import Iterator

import numpy as np

from veilmul_common.errors import InputError
from veilmul_server.training.private import secret_uniform
from veilmul_server.training.settings import Settings
from veilmul_server.training.steps import Indices

Split = tuple[Indices, Indices]


def hold_out(rows: Indices, targets: Indices, settings: Settings) -> Split:
    """Training and validation rows. `targets` has one for every row of the data set."""
    if settings.epsilon is not None:
        # A coin each, so that no row's presence decides where another goes.
        held = secret_uniform(len(rows)).numpy() < settings.validation
        return rows[~held], rows[held]
    if not settings.validation:
        return rows, rows[:0]
    if settings.series:
        return _apart(rows, len(rows) - max(1, round(settings.validation * len(rows))), settings)
    # Every n-th row of each label, starting late, so that a rare label is learnt first.
    mixed = _by_label(rows, targets, settings)
    ranks = np.arange(len(mixed)) - np.searchsorted(targets[mixed], targets[mixed])
    quota = np.floor(np.arange(len(mixed) + 1) * settings.validation + 0.5)
    held = (np.diff(quota) > 0) & (ranks > 0)
    return _required((mixed[~held], mixed[held]))


def folds(targets: Indices, settings: Settings) -> Iterator[Split]:
    """Stratified k-fold, or for series, walk-forward: each fold learns from its past alone."""
    rows, count = np.arange(len(targets)), settings.folds or 0
    mixed = _by_label(rows, targets, settings)
    for fold in range(count):
        if settings.series:
            start, stop = (len(rows) * n // (count + 1) for n in (fold + 1, fold + 2))
            yield _apart(rows[:stop], start, settings)
        else:
            yield _required((mixed[rows % count != fold], mixed[fold::count]))


def _by_label(rows: Indices, targets: Indices, settings: Settings) -> Indices:
    shuffled = np.random.default_rng(settings.seed).permutation(rows)
    return shuffled[np.argsort(targets[shuffled], kind="stable")]


def _apart(rows: Indices, start: int, settings: Settings) -> Split:
    """With a window's gap, so that no training label looks ahead into the later rows."""
    return _required((rows[: max(0, start - settings.window)], rows[start:]))


def _required(split: Split) -> Split:
    if not all(map(len, split)):
        raise InputError("there are too few rows to keep some for validation")
    return split
