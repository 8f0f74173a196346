"""The choices for a shape that are worth timing, the likeliest winners first."""

import contextlib
import itertools
import random
from collections.abc import Mapping

import octile
from octile.tune import layer_search, search, timing
from octile.tune.layer_problem import LayerProblem
from octile.tune.rounds import GemmProblem, options_of
from octile_gen.rules.files import Choice, LayerChoice

_WITHIN = 1.7  # of the shortest estimate
_GEMM_CHOICES, _LAYER_CHOICES = (30, 16), (7, 5)  # the best estimates, and a draw from the others
_WIDENED_FROM_ROWS = 512


def promising(
    estimates: Mapping[timing.Key, float], counts: tuple[int, int], draw: random.Random
) -> list[timing.Key]:
    """The choices worth timing. An estimate of 0 marks one that the cost model doesn't cover."""
    ranked = sorted((each for each, us in estimates.items() if us), key=estimates.__getitem__)
    near = [each for each in ranked if estimates[each] <= _WITHIN * estimates[ranked[0]]]
    best, others = near[: counts[0]], near[counts[0] :]
    return best + draw.sample(others, min(len(others), counts[1]))


def gemm_choices(problem: GemmProblem, draw: random.Random) -> list[Choice]:
    """A 4-bit linear of many rows also gets an FP8 instance, which runs on the widened weight."""
    shape = problem.shape
    chosen = promising(dict(search.legal_choices(problem)), _GEMM_CHOICES, draw)
    if shape.is_uncast and shape.m >= _WIDENED_FROM_ROWS:
        widened = Choice(octile.explain(shape.m, shape.n, shape.k, b_format="per_row").kernel)
        with contextlib.suppress(octile.UnsupportedError):
            problem.plan(options_of(widened))
            chosen.insert(1, widened)
    return chosen


def layer_choices(problem: LayerProblem, draw: random.Random) -> list[LayerChoice]:
    """The dispatcher's plan, the whole-layer ones, and plans that differ in one GEMM or in both."""
    layer, own = problem.shape, problem.plan()
    names = layer_search.gemm_instances(layer)
    start = dispatched = layer_search.choice_of(own)
    allowance = max(layer_search.workspace_allowance(layer), own.workspace_bytes)
    if dispatched.kernel not in names:
        unsplit = layer_search.legal_plans(problem, layer_search.twice(names))
        start = min(unsplit, key=lambda each: unsplit[each].estimated_us)

    def is_worth_it(plan: octile.MoePlan) -> bool:
        """4-bit layers have many plans of both kinds, so a kind that can't win is left out."""
        is_hopeless = layer.is_uncast and plan.estimated_us > _WITHIN * own.estimated_us
        return plan.workspace_bytes <= allowance and not is_hopeless

    rankings = []
    for choices in (
        layer_search.whole_choices(layer),
        layer_search.first_gemms(layer, start, names),
        layer_search.second_gemms(layer, start, names),
        layer_search.twice(names),
    ):
        plans = layer_search.legal_plans(problem, choices).items()
        estimates = {choice: plan.estimated_us for choice, plan in plans if is_worth_it(plan)}
        rankings.append(promising(estimates, _LAYER_CHOICES, draw))
    turns = itertools.chain.from_iterable(itertools.zip_longest(*rankings))
    return list(dict.fromkeys([dispatched, *filter(None, turns)]))
