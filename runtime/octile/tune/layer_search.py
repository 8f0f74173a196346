"""Times the ways to run one expert layer, varying one of its GEMMs at a time."""

import dataclasses
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence

import octile
from octile.scaled import ceil_div
from octile.tune import timing_in_model
from octile.tune.layer_problem import LayerProblem
from octile.tune.rounds import FINAL, Outcome, Screening, kernels_for, options_of, rested
from octile_gen.rules.files import LayerChoice
from octile_gen.shapes import ExpertLayer, Shape

_SPLITS = (2, 3, 4, 6, 8)
_MOST_SPLIT_TILES = 2048  # of 64x64; more fill the card without a split
_WIDEST_BOUND = 2.0  # on an estimate, over the lowest of its round
_ROUND_MS, _CAPTURE_MS = 400, 4
_REPLAYS = 6  # of all sets, in checking and timing one choice
_FEWEST_CHOICES = 6
_FINALISTS = 3  # from each round

Plans = dict[LayerChoice, octile.MoePlan]


def choice_of(plan: octile.MoePlan) -> LayerChoice:
    return LayerChoice(plan.kernel, plan.splits, plan.down_kernel, plan.down_splits)


def twice(names: Iterable[str]) -> list[LayerChoice]:
    """For each instance, the choice that runs both GEMMs on it, with K whole."""
    return [LayerChoice(name, 1, name, 1) for name in names]


def gemm_instances(layer: ExpertLayer) -> list[str]:
    return [each.name for each in kernels_for(layer) if each.family in ("tuned", "mixed")]


def whole_choices(layer: ExpertLayer) -> list[LayerChoice]:
    """The instances that run the whole layer, with no sort."""
    return twice(each.name for each in kernels_for(layer) if "_moe" in each.name)


def workspace_allowance(layer: ExpertLayer) -> float:
    """The bytes that the dispatcher keeps a workspace within, if some plan allows it."""
    if layer.is_uncast:
        return math.inf
    choices = layer.tokens * layer.top_k
    output = 2 * choices * layer.hidden
    return max(output + output // 10 + layer.tokens * layer.hidden + choices * layer.inner, 1 << 20)


def search_layer(
    problem: LayerProblem, within: float = math.inf, beyond: Container[str] = ()
) -> Outcome[LayerChoice]:
    """Tries the first GEMM's choices, then the second's behind the fastest, then holds a final.

    The instances `beyond` the menu are screened apart, and must beat the menu's best clearly.
    """
    layer, plan = problem.shape, problem.plan()
    menu = [name for name in gemm_instances(layer) if name not in beyond]
    dispatched = choice_of(plan)

    # The second GEMM starts out with its shortest estimate.
    unsplit = legal_plans(problem, twice(menu))
    downs = legal_plans(problem, second_gemms(layer, next(iter(unsplit), dispatched), menu))
    start = min(downs, key=lambda choice: downs[choice].estimated_us, default=dispatched)
    firsts = legal_plans(problem, first_gemms(layer, start, menu))
    wholes = legal_plans(problem, whole_choices(layer))
    allowance = workspace_allowance(layer)
    if all(each.workspace_bytes > allowance for each in (firsts | wholes).values()):
        allowance = max((each.workspace_bytes for each in firsts.values()), default=allowance)

    screening = Screening[LayerChoice](problem, problem.feed, problem.sets)

    def fastest_few(plans: Plans) -> list[LayerChoice]:
        fitting = {c: each for c, each in plans.items() if each.workspace_bytes <= allowance}
        choices = _promising(fitting, within, problem.sets, screening.method.rest_ms)
        return screening.time(choices)[:_FINALISTS]

    finalists = screening.time([dispatched]) + fastest_few(wholes)
    if leaders := fastest_few(firsts):
        seconds = fastest_few(legal_plans(problem, second_gemms(layer, leaders[0], menu)))
        leader = next(iter(seconds), leaders[0])
        # The first round's runners-up get the best second GEMM too.
        finalists += seconds + screening.time(
            dataclasses.replace(leader, kernel=each.kernel, splits=each.splits) for each in leaders
        )
        for vary in (first_gemms, second_gemms):
            new = vary(layer, leader, (name for name in gemm_instances(layer) if name in beyond))
            finalists += (leaders := fastest_few(legal_plans(problem, new)))
            leader = min([leader, *leaders], key=screening.samples.__getitem__)

    calls = {choice: problem.call(options_of(choice)) for choice in finalists}
    times = timing_in_model.compare(calls, problem.feed, rested(FINAL, problem.flops, problem.sets))
    # The dispatcher's plan can be too large if an earlier rule chose it.
    too_large = [dispatched] if plan.workspace_bytes > allowance else []
    return screening.outcome(times, dispatched, beyond, too_large)


def _promising(plans: Plans, within: float, sets: int, rest_ms: float) -> list[LayerChoice]:
    """As many as a round has time for.

    The cost model compares like with like best, so each kind of plan takes its turn.
    """
    lowest_us = min((plan.estimated_us for plan in plans.values()), default=0)
    kinds: dict[tuple[bool, ...], list[LayerChoice]] = {}
    for choice, plan in sorted(plans.items(), key=lambda each: each[1].estimated_us):
        if plan.estimated_us <= min(within, _WIDEST_BOUND) * lowest_us:
            kind = plan.fuses_activation, plan.gathers, plan.splits > 1, plan.down_splits > 1
            kinds.setdefault(kind, []).append(choice)
    affordable = int(_ROUND_MS / (_CAPTURE_MS + _REPLAYS * sets * lowest_us / 1e3 + rest_ms))
    turns = itertools.chain.from_iterable(itertools.zip_longest(*kinds.values()))
    return list(filter(None, turns))[: max(affordable, _FEWEST_CHOICES, 3 * len(kinds))]


def legal_plans(problem: LayerProblem, choices: Iterable[LayerChoice]) -> Plans:
    """The plans of those choices that can run the layer."""
    plans = {}
    for choice in choices:
        try:
            plans[choice] = problem.plan(options_of(choice))
        except octile.UnsupportedError:
            continue
    return plans


def _splits(gemm: Shape) -> Sequence[int]:
    tiles = gemm.groups * ceil_div(gemm.m, 64) * ceil_div(gemm.n, 64)
    most = ceil_div(gemm.k, 128) if tiles <= _MOST_SPLIT_TILES else 1
    return [1, *(splits for splits in _SPLITS if splits <= most)]


def first_gemms(
    layer: ExpertLayer, choice: LayerChoice, names: Iterable[str]
) -> Iterator[LayerChoice]:
    for name, splits in itertools.product(names, _splits(layer.gemms()[0])):
        yield dataclasses.replace(choice, kernel=name, splits=splits)


def second_gemms(
    layer: ExpertLayer, choice: LayerChoice, names: Iterable[str]
) -> Iterator[LayerChoice]:
    for name, splits in itertools.product(names, _splits(layer.gemms()[1])):
        yield dataclasses.replace(choice, down_kernel=name, down_splits=splits)
