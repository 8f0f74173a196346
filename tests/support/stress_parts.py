"""The parts of tests/stress.py that may share the card."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import torch

import octile
from octile_gen.catalog.families.tuned import FALLBACKS
from support.cast_fuzz import check_random_cast
from support.fenced import FENCES
from support.format_instances import direct_mxfp4_cases
from support.formats import A_FORMATS, FORMAT_BLOCKS, SCALE_DTYPES
from support.four_bit_cases import (
    extreme_instances,
    four_bit_instances,
    instance_cases,
    layer,
    random_layer_case,
    random_linear_case,
)
from support.gemm_cases import Case, GemmTensors
from support.gemm_fuzz import random_case, random_format_case
from support.gemm_instances import (
    dense_case,
    gemm_instances,
    granularities,
    grouped_cases,
    mx_instances,
    short_k_cases,
)
from support.gemv_cases import gemv_instances, ragged_case, random_gemv_case
from support.gpu import capture
from support.linear_cases import LinearCase, LinearTensors
from support.moe_cases import MoeCase, MoeTensors
from support.moe_instances import (
    direct_cases,
    forced_case,
    fuzzed_instances,
    layer_instances,
    random_moe_case,
    with_random_formats,
)
from support.norms import check_random_norm
from support.routing import check_combine, check_random_route
from support.shared_card import TENSORS, mixes, neighbours
from support.tensors import assert_same_bits, bits

REPEATS, REPEATS_PER_GRAPH = 1000, 20
THREADS = 8
SHARED_REPLAYS, REPLAYS_AT_A_TIME = 1_000_000, 2000


def fuzz(tally, seeds):
    for seed in seeds:
        command = f"python tests/stress.py fuzz --first {seed} --count 1"
        if seed % 4 == 3:
            with tally.check("casts", command):
                check_random_cast(seed, "cuda")
            continue
        if seed % 32 == 2:
            with tally.check("routings", command):
                check_random_route(seed)
                check_combine(seed)
            continue
        if seed % 10 == 0:
            case = random_linear_case(seed, four_bit_instances())
            kind, tensors = "4-bit linears", LinearTensors
        elif seed % 20 == 9:
            case = random_layer_case(seed, four_bit_instances())
            kind, tensors = "4-bit layers", MoeTensors
        elif seed % 8 == 5:
            case, kind, tensors = random_moe_case(seed, fuzzed_instances()), "layers", MoeTensors
            case = with_random_formats(case) if seed % 3 == 0 else case
        elif seed % 16 == 6:
            case, kind, tensors = random_gemv_case(seed, gemv_instances()), "gemv", GemmTensors
        elif seed % 3 == 0:
            case = random_format_case(seed, gemm_instances() + mx_instances())
            kind, tensors = "other formats", GemmTensors
        else:
            case = random_case(seed, gemm_instances())
            kind, tensors = case.layout, GemmTensors
        with tally.check(kind, f"{command}  # {case}"):
            problem = tensors(case, "cuda")
            try:
                problem.run()
            except octile.UnsupportedError:
                if case.options.kernel is None:
                    raise
                tally.counts["refused and run unforced"] += 1
                problem.case = case.but(options=octile.Options())
                problem.run()
            problem.check()


def _kinds_of_instance():
    """The first instance of each family, cluster shape, and set of granularities and schedules."""
    kinds, traits = {}, ("family", "granularities", "cluster", "schedules")
    for kernel in gemm_instances():
        kinds.setdefault(str([kernel.manifest[trait] for trait in traits]), kernel)
    return list(kinds.values())


def _scheduled_cases(kernels):
    return [
        dense_case(kernel, granularities(kernel)[0], schedule)
        for kernel in kernels
        for schedule in kernel.manifest["schedules"]
    ]


def _one_of_each_family():
    return list({kernel.family: kernel for kernel in reversed(gemm_instances())}.values())


def _check_exactly_allocated(tally, kernels, guard=0):
    """Ragged problems whose allocations end at their last element."""
    cases = [
        case.but(m=case.m // 2 + 3, n=case.n // 2 + 4, k=3 * 128 + 16)
        for case in _scheduled_cases(kernels)
    ]
    cases += [case.but(k=144) for kernel in kernels for case in grouped_cases(kernel)[::2]]
    cases += [case for kernel in kernels for case in short_k_cases(kernel)[:2]]
    unaligned = {"out": "unaligned", "scales": ("row_major", "strided"), "bias": "float16"}
    cases += [Case(m, 131, 272, accumulate=True, **unaligned) for m in (3, 261)]
    repacked = Case(131, 136, 4112, scales=("row_major", "strided"))
    cases += [repacked.using(kernel=FALLBACKS[0], schedule="split_k", splits=4)]
    # One cluster with more tiles than its queue holds.
    cases += [Case(515, 264, 144).using(kernel="tuned_128x128_block_e4m3_c2x1_r1", sm_limit=2)]
    _check_each(tally, "gemms", GemmTensors, cases, guard)


def _check_each(tally, kind, tensors, cases, guard):
    for case in cases:
        with tally.check(kind, case):
            problem = tensors(case, "cuda", guard)
            problem.run()
            torch.cuda.synchronize()  # a fault found while freeing would end the process unnamed
            problem.check()


def _kinds_of_layer():
    """One small layer for each epilogue, loader and cluster that serves only the layer."""
    traits = ("epilogue", "loader", "cluster")
    kinds = {
        str([kernel.manifest[trait] for trait in traits]): kernel for kernel in layer_instances()
    }
    return [forced_case(kernel).but(experts=5, hidden=144, top_k=2) for kernel in kinds.values()]


def _layers(tally, guard=0):
    ragged = MoeCase(37, 5, 144, 80, 3, "wild", biases=("float16", "float32"), all_experts=7)
    cases = [
        *_kinds_of_layer(),
        *[case.but(experts=5) for case in direct_cases()[2:]],
        ragged,
        ragged.but(x_dtype="float8_e4m3fn", weights_on_input=True, out="unaligned"),
        ragged.but(hidden=400, inner=272, block_rows=(1, 1)).using(splits=2, down_splits=2),
        ragged.but(tokens=1300, inner=64, out="x"),
        ragged.but(routing="none"),
    ]
    _check_each(tally, "layers", MoeTensors, cases, guard)


def format_cases():
    """Ragged GEMMs and layers in each format, and on one instance of each MX format."""
    ragged = Case(21, 131, 288, scales=("row_major", "row_major"))
    gemms = [ragged.but(formats=(name, None)) for name in A_FORMATS]
    gemms += [ragged.but(scale_dtypes=(name, name)) for name in SCALE_DTYPES[1:]]
    layers = []
    for name in FORMAT_BLOCKS:
        case = ragged.but(formats=(None, name))
        gemms += [case.but(m=1), case.but(packed=True), case.but(m=1100)]
        gemms += [case.but(layout="offsets", sizes=(5, 0, 30))]
        layers += [MoeCase(tokens, 5, 160, 96, 3, formats=(name, name)) for tokens in (1, 37)]
    gemms += [ragged.but(layout="k_grouped", sizes=(128, 256), formats=("mxfp8", "mxfp8"))]
    by_format = {kernel.manifest["format"]: kernel for kernel in reversed(mx_instances())}
    gemms += [case.but(k=3 * 128 + 32) for case in _scheduled_cases(by_format.values())]
    return gemms, layers


def formats(tally, guard=0):
    gemms, layers = format_cases()
    _check_each(tally, "other formats", GemmTensors, gemms, guard)
    _check_each(tally, "other formats", MoeTensors, layers, guard)


def four_bit(tally, guard=0, families=("streaming", "mixed")):
    """Each kind of instance for packed weights: ragged cases in each role, whole and split."""
    for kernel in extreme_instances():
        roles = {}
        for case in instance_cases(kernel)[1:] if kernel.family in families else ():
            is_plain = isinstance(case, MoeCase) and case.routing == "even"
            roles.setdefault((type(case), bool(case.options.splits), is_plain), case)
        for case in roles.values():
            _check_each(tally, "4-bit", TENSORS[type(case)], [case], guard)


def families(tally):
    _check_exactly_allocated(tally, _one_of_each_family())
    _check_each(tally, "layers", MoeTensors, _kinds_of_layer(), guard=0)
    forced = [case for case in format_cases()[0] if case.options.kernel]
    _check_each(tally, "other formats", GemmTensors, forced, guard=0)
    four_bit(tally, families=("mixed",))


def schedules(tally, guard=0):
    _check_exactly_allocated(tally, _kinds_of_instance(), guard)
    _layers(tally, guard)
    formats(tally, guard)
    four_bit(tally, guard, ("mixed",))
    casts(tally, guard)
    routing(tally, guard)


def fences(tally):
    for fence in FENCES:
        schedules(tally, fence)


def routing(tally, guard=0):
    """The kernels that have no pipeline: routing, combining, direct, gemv and streaming."""
    for seed in range(12):
        with tally.check("routings", f"routing {seed}"):
            check_random_route(seed, guard=guard)
            check_combine(seed, guard=guard)
    _check_each(tally, "layers", MoeTensors, [direct_cases()[0], *direct_mxfp4_cases()[:2]], guard)
    cases = [ragged_case(kernel).but(bias="float16") for kernel in gemv_instances()]
    cases += [case.but(packed=True) for case in cases if case.formats[1]]
    _check_each(tally, "gemv", GemmTensors, cases, guard)
    four_bit(tally, guard, ("streaming",))


def casts(tally, guard=0):
    for seed in range(90):
        with tally.check("casts", f"cast {seed}"):
            check_random_cast(seed, "cuda", guard=guard)
    for seed in range(20):
        with tally.check("casts", f"norm {seed}"):
            check_random_norm(seed, "cuda", guard=guard)


def _repeater(problem):
    """A graph that runs `problem` repeatedly, and the flags it sets where a result changes."""
    problem.run()
    problem.check()
    first = bits(problem.out).clone()
    changed = torch.zeros_like(first, dtype=torch.bool)

    def once():
        problem.reset()
        changed.logical_or_(bits(problem.run()) != first)

    return capture(*[once] * REPEATS_PER_GRAPH), changed


def _sm_holder():
    """A call that holds all but 24 SMs for tens of milliseconds."""
    sms = torch.cuda.get_device_properties().multi_processor_count - 24
    data = torch.zeros(16384, 65536, dtype=torch.float8_e4m3fn, device="cuda")
    operand = (data, torch.ones(128, 512, device="cuda"))
    options = octile.Options(schedule="data_parallel", sm_limit=sms)
    return lambda: octile.gemm(operand, operand, options=options)


def repeats(tally):
    """Each schedule on a full grid: alone, beside a busy stream, and with few SMs free."""
    cases = [
        case.but(k=4096).using(sm_limit=None) for case in _scheduled_cases(_one_of_each_family())
    ]
    cases += [Case(16, 2560, 8192), Case(1100, 4096, 1024).using(schedule="stream_k")]
    cases += [Case(16, 2560, 8192, formats=(None, name)) for name in ("mxfp4", "mxfp8", "per_row")]
    cases += [ragged_case(kernel).but(n=4096) for kernel in gemv_instances()]
    cases += [Case(2100, 8192, 512), Case(512, 2112, 7168)]
    cases += [Case(0, 1024, 512, "offsets", (300, 0, 5, 131))]
    cases += [MoeCase(tokens, 32, 1024, 256, 8, "skewed") for tokens in (1, 16, 128, 2100)]
    cases += [MoeCase(40, 8, 1024, 512, 2, "wild").using(splits=4, down_splits=2)]
    cases += [case.but(hidden=2048).using(sm_limit=None) for case in _kinds_of_layer()]
    for kind, cast_input in itertools.product(("mxfp4", "nvfp4", "int4_32_zeros"), (False, True)):
        options = octile.Options(cast_input=cast_input)
        counts = (700,) if cast_input else (2, 100)
        cases += [LinearCase(m, 2560, 4096, kind, options=options) for m in counts]
        cases += [
            layer(n, 32, 1024, 256, 8, kind, routing="skewed", options=options) for n in counts
        ]
    square = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
    other, hold_sms = torch.cuda.Stream(), _sm_holder()
    conditions = {
        "alone": lambda: None,
        "beside a busy stream": lambda: [square @ square for _ in range(100)],
        "with few SMs free": hold_sms,
    }
    for case in cases:
        graph = None
        for condition, neighbour in conditions.items():
            with tally.check(f"runs of {REPEATS} {condition}", f"{case} {condition}"):
                if graph is None:
                    problem = TENSORS[type(case)](case, "cuda")
                    graph, changed = _repeater(problem)
                torch.cuda.synchronize()
                with torch.cuda.stream(other):
                    neighbour()
                graph.replay()
                torch.cuda.current_stream().synchronize()
                if neighbour is hold_sms and not other.query():
                    tally.counts["seen to progress while the SMs were held"] += 1
                for _ in range(REPEATS // REPEATS_PER_GRAPH - 1):
                    graph.replay()
                assert not changed.any(), f"{int(changed.sum())} elements changed between runs"


def threads(tally):
    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            for seed in range(10):
                random_case(100 * index + seed).check("cuda")
            for schedule in ("data_parallel", "split_k", "stream_k"):  # all threads share the plan
                problem = GemmTensors(
                    Case(40, 2560, 4096, seed=index).using(schedule=schedule), "cuda"
                )
                first = problem.run().clone()
                problem.check()
                results = [problem.run().clone() for _ in range(100)]
                assert_same_bits(torch.stack(results), first.expand(100, -1, -1), problem.case)
            for case in (
                MoeCase(40, 8, 512, 128, 4, out="new", seed=index),
                layer(40, 8, 512, 128, 4, "nvfp4", out="new", seed=index),
                LinearCase(40, 512, 2048, "int4_128", seed=index),
            ):
                problem = TENSORS[type(case)](case, "cuda")
                results = torch.stack([problem.call() for _ in range(100)])
                problem.check()
                assert_same_bits(results, problem.out.expand_as(results), case)

    with ThreadPoolExecutor(THREADS) as pool:
        for index, future in enumerate([pool.submit(work, index) for index in range(THREADS)]):
            with tally.check("threads", f"thread {index}"):
                future.result()


def shared(tally):
    """Graphs that mix all kinds of call take turns on one workspace, beside other processes."""
    graphs = mixes()
    with neighbours():
        for name in itertools.cycle(graphs):
            if tally.counts["replays"] >= SHARED_REPLAYS:
                return
            tally.counts["replays"] += REPLAYS_AT_A_TIME
            with tally.check("turns", name):
                wrong = graphs[name].count_wrong(REPLAYS_AT_A_TIME)
                tally.counts["wrong replays"] += wrong
                assert not wrong, f"{wrong} of {REPLAYS_AT_A_TIME} replays changed the result"
