"""DeepSurv (Katzman et al. 2018), tuned on the paper's grid (B.1)."""

from itertools import product

import numpy as np
import torch
from torch import nn

from survpfn.data.cohort.cohort import Cohort
from survpfn.eval.baselines.proportional import MAX_LOG_HAZARD_RATIO, ProportionalHazards
from survpfn.eval.folds import select_on_holdout
from survpfn.stats.cox import PartialLikelihood

type Hyperparameters = tuple[int, float, float]  # first hidden width, dropout, learning rate
HYPERPARAMETER_GRID: list[Hyperparameters] = list(product([128, 256, 512], [0.0, 0.1], [1e-3, 1e-4, 1e-5]))
MAX_EPOCHS, EARLY_STOPPING_EPOCHS, WEIGHT_DECAY = 300, 20, 1e-4


class DeepSurv(ProportionalHazards):
    def fit_risk_model(self, x: np.ndarray, cohort: Cohort) -> None:
        best_epochs: dict[Hyperparameters, int] = {}

        def fit_predict_risk(candidate: Hyperparameters, train: np.ndarray, test: np.ndarray) -> np.ndarray:
            validation = x[test], PartialLikelihood(cohort.outcome[test])
            network, best_epochs[candidate] = _train_network(candidate, x[train], cohort[train], MAX_EPOCHS, validation)
            return _predict_risk(network, x[test])

        selected = select_on_holdout(HYPERPARAMETER_GRID, cohort, fit_predict_risk)
        self.network, _ = _train_network(selected, x, cohort, best_epochs[selected], None)

    def predict_risk(self, x: np.ndarray) -> np.ndarray:
        return _predict_risk(self.network, x)


@torch.no_grad()
def _predict_risk(network: nn.Module, x: np.ndarray) -> np.ndarray:
    return network.eval()(torch.as_tensor(x, dtype=torch.float32))[:, 0].double().numpy()


def _train_network(
    hyperparameters: Hyperparameters,
    x: np.ndarray,
    cohort: Cohort,
    epoch_count: int,
    validation: tuple[np.ndarray, PartialLikelihood] | None,
) -> tuple[nn.Module, int]:
    """Return the best network and its epoch, from full-batch Adam with early stopping on `validation`, if given."""
    width, dropout, learning_rate = hyperparameters
    likelihood, inputs = PartialLikelihood(cohort.outcome), torch.as_tensor(x, dtype=torch.float32)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = nn.Sequential(
            *(nn.Linear(x.shape[1], width), nn.ReLU(), nn.Dropout(dropout)),
            *(nn.Linear(width, 32), nn.ReLU(), nn.Dropout(dropout), nn.Linear(32, 1)),
        )
        optimizer = torch.optim.Adam(network.parameters(), learning_rate, weight_decay=WEIGHT_DECAY, fused=True)
        best_log_likelihood, best_epoch, best_state = -np.inf, epoch_count, None
        for epoch in range(1, epoch_count + 1):
            risk = network.train()(inputs)[:, 0]
            relative_risk = (risk - risk.max()).detach().double().numpy()
            # The gradient of the log partial likelihood in each row's risk is that row's martingale residual.
            residual = likelihood.event_mask - likelihood.compute_expected_events(
                np.maximum(relative_risk, -MAX_LOG_HAZARD_RATIO)
            )
            optimizer.zero_grad()
            risk.backward(risk.new_tensor(-residual / max(1, likelihood.event_mask.sum())))
            optimizer.step()
            if validation is None:
                continue
            validation_x, validation_likelihood = validation
            if (log_likelihood := validation_likelihood(_predict_risk(network, validation_x))) > best_log_likelihood:
                best_log_likelihood, best_epoch = log_likelihood, epoch
                best_state = {name: parameter.data.clone() for name, parameter in network.named_parameters()}
            elif epoch - best_epoch >= EARLY_STOPPING_EPOCHS:
                break
    if best_state:
        network.load_state_dict(best_state)
    return network, best_epoch
