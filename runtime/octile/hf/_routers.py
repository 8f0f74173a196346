"""Runs a model's routers as `octile.select_experts`.

A router is found by what its code does in a trial on the CPU, and becomes an instance of a subclass
of its own class. That runs the model's own code whenever anything could miss it.
"""

import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as global_hooks

import octile
from octile.errors import OctileError
from octile.nn import Experts
from octile.ops.router import reference
from octile.ops.tracing import PLAIN_TYPES, is_tracing
from octile_gen.catalog.codes import SCORINGS

_SETTINGS = frozenset((int, float, bool, str, type(None)))
_MOST_COUNT = 64  # of groups, and of a scale; a router's larger numbers are its sizes
_QUICK_TOKENS, _TOKENS = 32, 1024  # of the trial that rules out most candidates, and of the last


class Routing(NamedTuple):
    """`select_experts`'s keywords, and the router's own names for those that are tensors."""

    keywords: dict[str, Any]
    vectors: dict[str, str]


class FusedRouter:
    """A mixin for a router whose logits nobody reads.

    Pickles name `_new`, this attribute and `Routing`.
    """

    _octile_trial: tuple[Routing, dict[str, Any]]  # what it found, and under which settings

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_tracing() and len(args) == 1 and not kwargs and self._may_fuse(x := args[0]):
            routing = self._octile_trial[0]
            vectors = {key: getattr(self, name) for key, name in routing.vectors.items()}
            if all(type(each) in PLAIN_TYPES for each in (x, self.weight, *vectors.values())):
                rows = x if x.dim() == 2 else x.flatten(0, -2)
                ids, weights = octile.select_experts(
                    rows, self.weight, **routing.keywords, **vectors
                )
                return None, weights, ids
        return super().forward(*args, **kwargs)  # type: ignore[misc]

    def _may_fuse(self: Any, x: Tensor) -> bool:
        """In training, a checkpointed pass without gradients must choose as its repeat does."""
        return (
            _gains(x)
            and not (self.training or torch.is_grad_enabled())
            and not (self._forward_hooks or global_hooks._global_forward_hooks)
            and ("forward" not in vars(self) or "_hf_hook" in vars(self))  # accelerate's only moves
            and self._octile_trial[1] == _settings(self)
        )

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _new, type(self).__bases__[1:], self.__getstate__()


def fuse_routers(model: Module) -> None:
    found: dict[Any, Routing | None] = {}  # a model's routers are alike, and a trial takes a while
    router: Any
    for router in filter(None, map(_router_of, model.modules())):
        key = type(router), *_settings(router).items(), *_tensors(router)
        found[key] = found[key] if key in found else _routing_of(router)
        if found[key]:
            router._octile_trial = found[key], _settings(router)
            if not isinstance(router, FusedRouter):
                router.__class__ = _subclass(router.__class__)


def _gains(x: Tensor) -> bool:
    return x.is_cuda


@functools.cache
def _subclass(own: type) -> Any:
    """It keeps the name, by which transformers and accelerate know a class."""
    return type(own.__name__, (FusedRouter, own), {"__module__": own.__module__})


def _new(own: type) -> Any:
    return object.__new__(_subclass(own))


def _settings(router: Module) -> dict[str, Any]:
    """Such as `top_k`, which a user may change."""
    own = vars(router).items()
    return {k: v for k, v in own if type(v) in _SETTINGS and k[0] != "_" and k != "training"}


def _tensors(router: Module) -> dict[str, Tensor]:
    return dict(itertools.chain(router.named_parameters(), router.named_buffers()))


def _router_of(block: Module) -> Module | None:
    """The child whose logits the block drops, and whose weights and ids only `Experts` reads."""
    children: dict[str, Any] = dict(block.named_children())
    # PEFT may have wrapped the experts already.
    bases = {
        n: m.get_base_layer() if hasattr(m, "get_base_layer") else m for n, m in children.items()
    }
    if not (experts := next((m for m in bases.values() if isinstance(m, Experts)), None)):
        return None
    shape = experts.num_experts, experts.hidden_size
    matrices = {name: each._parameters.get("weight") for name, each in children.items()}
    names = [name for name, each in matrices.items() if each is not None and each.shape == shape]
    if len(names) != 1 or isinstance(router := children[names[0]], torch.nn.Linear):
        return None
    logits, weights, ids = object(), object(), object()  # code can only pass these on
    routes = []

    def route(x: Tensor, *given: object) -> Tensor:
        routes.append(given)
        return x

    parts = {name: route if each is experts else torch.clone for name, each in bases.items()}
    x = torch.ones(2, 3, experts.hidden_size, device="cpu")
    y = _run(block, parts | {names[0]: lambda x: (logits, weights, ids)}, x)
    is_returned = any(r is logits or r is ids for r in (y if isinstance(y, tuple) else (y,)))
    is_plain = y is not None and not is_returned and not router._modules
    return router if is_plain and routes == [(ids, weights)] else None


def _routing_of(router: Module) -> Routing | None:
    """If `select_experts` chooses and weighs as the router does, on random tensors."""
    generator, own = torch.Generator().manual_seed(0), _tensors(router)
    vectors = [name for name in own if name != "weight"]
    if not all(each.is_floating_point() and each.dim() for each in own.values()):
        return None

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    drawn = {name: normal(*each.shape) / each.shape[-1] ** 0.5 for name, each in own.items()}
    for name in vectors:  # negative scores show how the experts outside a group are masked
        drawn[name] -= 1
    sizes = _QUICK_TOKENS, _TOKENS
    gains = [torch.linspace(0.1, 3, tokens, device="cpu")[:, None] for tokens in sizes]
    few, many = (normal(len(each), own["weight"].shape[1]) * each for each in gains)
    if not ((quick := _trial(router, drawn, few)) and (thorough := _trial(router, drawn, many))):
        return None
    trials = [quick, thorough]
    # A router that keeps most of its groups chooses much like one without groups. So each count is
    # also tried as 1, which makes a limit on the groups change most choices.
    for name, count in _settings(router).items():
        narrowed = type(count) is int and count > 1 and _trial(router, drawn | {name: 1}, few)
        if narrowed and narrowed.ids.shape == quick.ids.shape and not narrowed.chose(quick.ids):
            trials.insert(0, narrowed._replace(narrowed_count=count))
    # The sigmoids of large logits are all 1, so ranking them differs from ranking the logits.
    top_k = quick.ids.shape[-1]
    if (large := _trial(router, drawn, 20 * few)) and large.chose(large.logits.topk(top_k)[1]):
        trials.append(large)
    for routing in _candidates(router, top_k, vectors):
        given = {key: drawn[name] for key, name in routing.vectors.items()}
        if all(each.is_passed_by(routing.keywords | given) for each in trials):
            return routing
    return None


class _Trial(NamedTuple):
    """What a router made of some logits."""

    logits: Tensor
    ids: Tensor
    weights: Tensor
    narrowed_count: int = 0  # the usual value of the router's setting that this trial set to 1

    def chose(self, ids: Tensor) -> bool:
        return self.ids.long().sort()[0].equal(ids.long().sort()[0])

    def is_passed_by(self, keywords: dict[str, Any]) -> bool:
        """Whether `select_experts` agrees, with the same setting narrowed to 1."""
        if keywords["top_groups"] == self.narrowed_count:
            keywords = keywords | {"top_groups": 1}
        elif keywords["groups"] == self.narrowed_count:
            keywords = keywords | {"groups": 1}
        identity = torch.eye(self.logits.shape[1], dtype=self.logits.dtype, device="cpu")
        try:
            choice = reference.select_experts(self.logits, identity, **keywords)
        except OctileError:
            return False
        expected = self._by_expert(self.ids, self.weights)
        return torch.allclose(self._by_expert(*choice), expected, rtol=1e-4, atol=1e-7)

    def _by_expert(self, ids: Tensor, weights: Tensor) -> Tensor:
        return torch.zeros_like(self.logits).scatter_(1, ids.long(), weights.to(self.logits.dtype))


def _trial(router: Module, parts: dict[str, Any], x: Tensor) -> _Trial | None:
    result = _run(router, parts, x)
    if not (isinstance(result, tuple) and len(result) == 3 and isinstance(result[2], Tensor)):
        return None
    return _Trial(x @ parts["weight"].T, result[2], result[1])


def _candidates(router: Module, top_k: int, vectors: list[str]) -> Iterator[Routing]:
    settings = _settings(router).values()
    numbers = [n for n in settings if type(n) in (int, float) and 0 < n <= _MOST_COUNT]
    counts = sorted({n for n in numbers if type(n) is int}, reverse=True)
    groupings = [(None, None), *itertools.combinations_with_replacement(counts, 2)]
    roles = itertools.permutations(("bias", "selection_bias"), len(vectors))
    scales = dict.fromkeys([1.0, *(n for n in numbers if type(n) is float)])
    names = "groups", "top_groups", "scoring", "renormalize", "scale"
    choices = groupings, roles, SCORINGS, (True, False), scales
    for grouping, role, *rest in itertools.product(*choices):
        keywords = dict(zip(names, (*grouping, *rest), strict=True)) | {"top_k": top_k}
        yield Routing(keywords, dict(zip(role, vectors, strict=True)))


@torch.no_grad()
def _run(module: Module, parts: dict[str, Any], x: Tensor) -> Any:
    """The result of its class's code in evaluation mode, with other parts. None if that raises."""
    twin = copy.copy(module)
    vars(twin).update(parts, training=False)
    own = type(module).__bases__[1] if isinstance(module, FusedRouter) else type(module)
    try:
        return own.forward(twin, x)  # type: ignore[attr-defined]
    except Exception:  # a model's code may raise anything on a stand-in
        return None
