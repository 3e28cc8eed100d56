"""Train/test splits that are grouped by subject and stratified by event, and the one loop that runs over them."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor

import numpy as np
from sklearn.model_selection import StratifiedKFold, train_test_split
from tqdm import tqdm

from survpfn.data.cohort.cohort import Cohort
from survpfn.eval.metrics import IPCWScorer

type Split = tuple[np.ndarray, np.ndarray]  # training row indices, test row indices

PROGRESS_DELAY = 2  # seconds before a progress bar is drawn


def map_splits[Train, Test, Result](
    fit_predict: Callable[[Train, Test], Result],
    splits: Sequence[tuple[Train, Test]],
    progress_label: str | None = None,
    executor: Executor | None = None,
) -> Iterator[Result]:
    """Call `fit_predict(train, test)` on each split.

    Parameters
    ----------
    fit_predict : callable
        Fits on `train` and returns its predictions or scores for `test`.
    splits : sequence of (train, test)
        Usually row indices, but both are passed through unchanged.
    progress_label : str, optional
        The label of a progress bar, which is drawn only if stderr is a terminal. By default there is no bar.
    executor : Executor, optional
        A thread pool. All splits are submitted before this function returns, so the caller can do other work before
        it iterates. By default each split runs in the calling thread when its result is requested.

    Returns
    -------
    iterator
        One result per split, in the order of `splits`.
    """
    results = (executor.map if executor else map)(lambda split: fit_predict(*split), splits)
    return _track_progress(results, progress_label, len(splits)) if progress_label else results


def _track_progress[Result](results: Iterator[Result], label: str, total: int) -> Iterator[Result]:
    with tqdm(results, label, total, unit="fit", delay=PROGRESS_DELAY, disable=None) as progress:
        yield from progress


def create_cross_validation_splits(cohort: Cohort, seed: int, fold_count: int = 5) -> list[Split]:
    """Return `folds` splits, or one per subject if there are fewer subjects. Each row is in one test set."""
    subject_index, event = _get_subject_events(cohort)
    strata = np.where(np.bincount(event)[event] >= fold_count, event, -1)  # rare event codes form one stratum
    stratum_sizes = np.unique(strata, return_counts=True)[1]
    if stratum_sizes.min() >= fold_count:
        splitter = StratifiedKFold(fold_count, shuffle=True, random_state=seed)
        test_subjects = [test for _, test in splitter.split(event, strata)]
    else:  # StratifiedKFold needs `folds` subjects per stratum, so assign round-robin in event order
        shuffled = np.random.default_rng(seed).permutation(len(event))
        sorted_by_event = shuffled[np.argsort(event[shuffled], kind="stable")]
        test_subjects = [sorted_by_event[fold::fold_count] for fold in range(min(fold_count, len(event)))]
    return [_split_rows(subject_index, test) for test in test_subjects]


def create_tuning_split(cohort: Cohort) -> Split:
    """Return the paper's inner split: 80/20, stratified by event."""
    subject_index, event = _get_subject_events(cohort)
    strata = event if np.unique(event, return_counts=True)[1].min() > 1 and len(event) >= 10 else None
    test_subjects = train_test_split(np.arange(len(event)), test_size=0.2, stratify=strata, random_state=0)[1]
    return _split_rows(subject_index, test_subjects)


def select_on_holdout[Setting](
    candidates: Sequence[Setting],
    cohort: Cohort,
    fit_predict_risk: Callable[[Setting, np.ndarray, np.ndarray], np.ndarray],
) -> Setting:
    """Return the first of `candidates` with the highest Harrell's C on the tuning split.

    `fit_predict_risk(candidate, train, test)` fits on the `train` rows and returns a risk score per `test` row.
    """
    train, test = create_tuning_split(cohort)
    scorer = IPCWScorer.from_equal_weights(cohort.outcome[test])
    scores = [
        scorer.compute_concordance(fit_predict_risk(candidate, train, test), np.inf)[0] for candidate in candidates
    ]
    return candidates[int(np.argmax(np.nan_to_num(scores)))]


def _get_subject_events(cohort: Cohort) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's zero-based subject index, and each subject's largest event code."""
    _, subject_index = np.unique(cohort.subject, return_inverse=True)
    event = np.zeros(subject_index.max() + 1, int)
    np.maximum.at(event, subject_index, cohort.outcome.event)
    return subject_index, event


def _split_rows(subject_index: np.ndarray, test_subjects: np.ndarray) -> Split:
    test_mask = np.isin(subject_index, test_subjects)
    return np.flatnonzero(~test_mask), np.flatnonzero(test_mask)
