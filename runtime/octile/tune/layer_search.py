"""Times the ways to run one expert layer, varying one of its GEMMs at a time."""

import dataclasses
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence

import octile
from octile.scaled import ceil_div
from octile.tune import timing, timing_in_model
from octile.tune.layer_problem import TOLERANCE, LayerProblem
from octile.tune.rounds import FINAL, SCREENING, Outcome, fastest, rested
from octile.tune.search import kernels_for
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


def options_of(choice: LayerChoice) -> octile.Options:
    return octile.Options(**vars(choice))


def choice_of(plan: octile.MoePlan) -> LayerChoice:
    return LayerChoice(plan.kernel, plan.splits, plan.down_kernel, plan.down_splits)


def twice(names: Iterable[str]) -> list[LayerChoice]:
    """For each instance, the choice that runs both GEMMs on it, with K whole."""
    return [LayerChoice(name, 1, name, 1) for name in names]


def direct_choices() -> list[LayerChoice]:
    return twice(each.name for each in octile.kernels() if each.family == "direct")


def workspace_allowance(layer: ExpertLayer) -> int:
    """The bytes that the dispatcher keeps a workspace within, if some plan allows it."""
    choices = layer.tokens * layer.top_k
    output = 2 * choices * layer.hidden
    return max(output + output // 10 + layer.tokens * layer.hidden + choices * layer.inner, 1 << 20)


def search_layer(
    problem: LayerProblem, within: float = math.inf, beyond: Container[str] = ()
) -> Outcome[LayerChoice]:
    """Tries the first GEMM's choices, then the second's behind the fastest, then holds a final.

    The instances `beyond` the menu are screened apart, and must beat the menu's best clearly.
    """
    tuned = [each.name for each in kernels_for(problem.layer.format) if each.family == "tuned"]
    menu = [name for name in tuned if name not in beyond]
    plan = problem.plan()
    dispatched = choice_of(plan)

    # The second GEMM starts out with its shortest estimate.
    unsplit = legal_plans(problem, twice(menu))
    downs = legal_plans(problem, second_gemms(problem.layer, next(iter(unsplit), dispatched), menu))
    start = min(downs, key=lambda choice: downs[choice].estimated_us, default=dispatched)
    firsts = legal_plans(problem, first_gemms(problem.layer, start, menu))
    directs = legal_plans(problem, direct_choices())
    allowance = workspace_allowance(problem.layer)
    if all(each.workspace_bytes > allowance for each in (firsts | directs).values()):
        allowance = max((each.workspace_bytes for each in firsts.values()), default=allowance)

    screening = _Screening(problem, min(within, _WIDEST_BOUND), allowance)
    finalists = screening.time([dispatched]) + screening.run(directs)
    if leaders := screening.run(firsts):
        seconds = screening.run(legal_plans(problem, second_gemms(problem.layer, leaders[0], menu)))
        leader = next(iter(seconds), leaders[0])
        # The first round's runners-up get the best second GEMM too.
        finalists += seconds + screening.time(
            dataclasses.replace(leader, kernel=each.kernel, splits=each.splits) for each in leaders
        )
        for vary in (first_gemms, second_gemms):
            new = vary(problem.layer, leader, (name for name in tuned if name in beyond))
            finalists += (leaders := screening.run(legal_plans(problem, new)))
            leader = min([leader, *leaders], key=screening.samples.__getitem__)

    calls = {choice: problem.call(options_of(choice)) for choice in finalists}
    times = timing_in_model.compare(calls, problem.feed, rested(FINAL, problem.flops, problem.sets))
    dispatched_us = times.get(dispatched, math.inf)
    if plan.workspace_bytes > allowance:  # an earlier rule may have chosen it
        times.pop(dispatched, None)
    new_times = {c: us for c, us in times.items() if any(name in beyond for name in c.kernels)}
    if not (menu_times := {c: us for c, us in times.items() if c not in new_times}):
        raise octile.OctileError(f"every plan gave a wrong result for {problem.layer}")
    menu_best = fastest(menu_times, dispatched)
    menu_us = times[menu_best]
    best = fastest({menu_best: menu_us} | new_times, menu_best)
    return Outcome(
        best, times[best], dispatched_us, screening.samples, screening.wrong, menu_best, menu_us
    )


class _Screening:
    """Checks and quickly times choices, each once."""

    def __init__(self, problem: LayerProblem, within: float, allowance: int) -> None:
        self.samples: dict[LayerChoice, float] = {}
        self.wrong: list[LayerChoice] = []
        self._problem, self._within, self._allowance = problem, within, allowance
        self._method = rested(SCREENING, problem.flops, problem.sets)
        self._feed_us = problem.feed.alone_us(SCREENING)

    def run(self, plans: Plans) -> list[LayerChoice]:
        """The fastest few of the promising plans, the winner first."""
        return sorted(self.time(self._promising(plans)), key=self.samples.__getitem__)[:_FINALISTS]

    def time(self, choices: Iterable[LayerChoice]) -> list[LayerChoice]:
        """Times the choices, and returns those that give the right result."""
        problem, choices = self._problem, list(choices)
        for choice in choices:
            if choice in self.samples or choice in self.wrong:
                continue
            call = problem.call(options_of(choice))
            if problem.error(call) <= TOLERANCE:
                us = timing.measure(problem.feed.before(call), problem.sets, self._method)
                self.samples[choice] = us - self._feed_us
            else:
                self.wrong.append(choice)
        return [choice for choice in choices if choice in self.samples]

    def _promising(self, plans: Plans) -> list[LayerChoice]:
        """As many as a round has time for.

        The cost model compares like with like best, so each kind of plan takes its turn.
        """
        fitting = [each for each in plans.items() if each[1].workspace_bytes <= self._allowance]
        if not fitting:
            return []
        fitting.sort(key=lambda each: each[1].estimated_us)
        lowest_us = fitting[0][1].estimated_us
        kinds: dict[tuple[bool, ...], list[LayerChoice]] = {}
        for choice, plan in fitting:
            if plan.estimated_us <= self._within * lowest_us:
                kind = plan.fuses_activation, plan.gathers, plan.splits > 1, plan.down_splits > 1
                kinds.setdefault(kind, []).append(choice)
        busy_ms = _REPLAYS * self._problem.sets * lowest_us / 1e3
        affordable = int(_ROUND_MS / (_CAPTURE_MS + busy_ms + self._method.rest_ms))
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
