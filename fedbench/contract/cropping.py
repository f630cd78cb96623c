"""The check that a method computes the same whether or not kernels keep their dead taps."""

from dataclasses import replace

import torch
from torch import Tensor

from fedbench.contract.comparing import BreachError
from fedbench.contract.trials import Trials
from fedbench.core.errors import listing
from fedbench.experiment.experiment import Experiment
from fedbench.experiment.lineage import DECLARATION, declarations, undeclared_overrides
from fedbench.experiment.mistakes import in_one_line
from fedbench.models.fast.rewrite import full_state
from fedbench.models.model import Model
from fedbench.runtime.rehearsal.miniature import Miniature
from fedbench.runtime.rehearsal.traces import leaving_no_trace
from fedbench.training.determinism import repeatable
from fedbench.training.tensors import tensors_of

#: By how much of its norm a result may differ. That is far above the rounding of float64, and
#: above that of a few float32 values, which a method may use whatever the model's type.
_TOLERANCE = 1e-5


class _InFloat64(Experiment):
    def trained_form(self, stock: Model) -> Model:
        return super().trained_form(stock.double())


def cropped_kernels(trials: Trials) -> str | None:
    """Where it allows cropped kernels, they give the results of full ones."""
    if not all(declarations(trials.method).values()):
        return None
    experiment = _InFloat64.load([*trials.with_dead_taps().items()])
    if experiment.job.client.moves_dead_taps_unevenly:
        return None
    try:
        full = _results(experiment, crop=False)
    except Exception as error:  # Somebody else's method can raise anything.
        return f"But that needs a run in float64, which fails: {in_one_line(error)}"
    difference = _difference(experiment, full)
    undeclared = listing(dict.fromkeys(c.__name__ for c, _ in undeclared_overrides(trials.method)))
    if undeclared and difference:
        return f"It keeps full kernels, and must: with cropped ones, {difference}."
    if undeclared:
        return (
            "It keeps full kernels, and cropped ones gave the same results here. If it never clips "
            f"or\nperturbs weights under any options, set `{DECLARATION} = True` in {undeclared}."
        )
    if difference:
        raise BreachError(f"With cropped kernels, {difference}. Set `{DECLARATION} = False`.")
    return None


def _difference(experiment: Experiment, full: dict[str, Tensor]) -> str | None:
    try:
        cropped = _results(experiment, crop=True)
    except Exception as error:
        return f"it fails ({in_one_line(error)})"
    for name, expected in full.items():
        found = cropped.get(name)
        if found is None or (found - expected).norm() > _TOLERANCE * expected.norm() + 1e-9:
            return f"its {name} is another"
    return None


def _results(experiment: Experiment, *, crop: bool) -> dict[str, Tensor]:
    """Return the final model in the stock shapes, and the numbers of the last evaluation."""
    blueprint = replace(experiment.blueprint, crops_kernels=crop)
    with repeatable(experiment.job.run.threads), leaving_no_trace(experiment.job.method):
        run = Miniature(replace(experiment, blueprint=blueprint))
        for server_round in range(1, run.strategy.num_rounds + 1):
            run.train(server_round)
        run.evaluate(run.strategy.num_rounds)
    last = run.strategy.evaluations[-1]
    numbers = {"training loss": last.train_loss, **run.method.readings()}
    results = full_state(run.model, tensors_of(run.method.state["model"]))
    results |= {name: torch.tensor(value, dtype=torch.float64) for name, value in numbers.items()}
    return {name: tensor.double() for name, tensor in results.items()}
