"""Builds mlx-lm's architectures with small random weights, and checks accelerate on each.

Run it to check them all and write the table in docs/models.md, or name some to check only those.
The settings are those of published checkpoints: see checkpoints.py.
"""

import copy
import importlib
import itertools
import pkgutil
import sys
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from importlib.util import find_spec
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.models
import pytest
from mlx.utils import tree_map
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import make_prompt_cache

import mlx_fused
from checkpoints import CHECKPOINTS, VOCABULARY, architecture, scaled_down
from checkpoints import LAYERS as LAYERS
from helpers import distance, primitives
from mlx_fused._tools.bench.models import can_batch
from toolchain import ROOT
from versions import OLD_MLX_LM

TOLERANCE = 1e-4
# Their scores are not scaled. Noise in the last bit of stock attention moves Gemma 3n's logits by
# 3e-4, and Gemma 4's by 1e-4.
TOLERANCES = {"gemma3n": 1e-3, "gemma4": 5e-4, "gemma4_text": 5e-4}
NOT_TRIED = {"muse_spark": "mlx-lm rotates it in a kernel that only Metal can run"}

# Here mlx-lm's own model gives other logits with a cache than without, even for one sequence. So
# the right ones are not known, and these are held to stock mlx-lm with one sequence at a time.
ALWAYS_AT_ODDS = ("gemma3n", "phi3small", "plamo3")
# This one rounds its keys to 4 and 8 bits, so it depends on the last bits of the BLAS's products.
AT_ODDS = (*ALWAYS_AT_ODDS, "deepseek_v41")
# The layers that make a mask of their own once a sequence is long, which it is here.
SPARSE = {"minimax_m3_vl": 1}
# These raise in any batch of stock mlx-lm.
NO_BATCHES = ("afm7", "gemma3n") if OLD_MLX_LM else ()

if OLD_MLX_LM:
    for name in CHECKPOINTS:
        if not find_spec(f"mlx_lm.models.{architecture(name)}"):
            NOT_TRIED[name] = "this mlx-lm does not have it"
        elif architecture(name) in ("llama4", "phi3small"):
            NOT_TRIED[name] = "this mlx-lm itself fails on it, at this size"
    AT_ODDS += ("falcon_h1",)  # Without a cache, only its first layer runs.
TRIED = [name for name in CHECKPOINTS if name not in NOT_TRIED]

DOCS = ROOT / "docs/models.md"
MARKER = "<!-- tests/architectures.py writes the rest. -->\n"


def if_reliable(name):
    """The name as a parameter of a test that needs the model's pass without a cache."""
    why = NOT_TRIED.get(name) or "this mlx-lm differs from itself on it" * (name in AT_ODDS)
    return pytest.param(name, marks=pytest.mark.skipif(bool(why), reason=why))


def names():
    found = []
    for module in pkgutil.iter_modules(mlx_lm.models.__path__):
        try:
            members = vars(importlib.import_module(f"mlx_lm.models.{module.name}"))
        except (ImportError, SystemExit):  # It needs a package of its own.
            continue
        if "Model" in members and "ModelArgs" in members:
            found.append(module.name)
    return found


def config(name, **changes):
    """The scaled-down config.json of an entry of CHECKPOINTS, with changes to its text model."""
    settings = copy.deepcopy(scaled_down(name))
    settings.get("text_config", settings).update(changes)
    return settings


def build(name, **changes):
    module = importlib.import_module(f"mlx_lm.models.{architecture(name)}")
    settings = config(name, **changes)
    mx.random.seed(0)
    # BitNet's projections are a Metal kernel, so plain ones take their place.
    with mock.patch("mlx_lm.models.bitnet.BitLinear", nn.Linear):
        model = module.Model(module.ModelArgs.from_dict(settings))

    # Norm weights start as ones and some others as zeros, which would hide a mistake with either.
    def shaken(x):
        is_flat = mx.issubdtype(x.dtype, mx.floating) and x.size and x.min() == x.max()
        return x + 0.2 * mx.random.normal(x.shape, x.dtype) if is_flat else x

    model.update(tree_map(shaken, model.parameters()))
    # Granite scales its scores down so far that small weights would attend evenly, rotated or not.
    if "attention_multiplier" in settings:
        for path, layer in model.named_modules():
            if path.endswith(("q_proj", "k_proj")):
                layer.weight *= 8
    model.eval()
    mx.eval(model.parameters())
    return model


def counted(model, tokens, cache):
    """The logits of a call, and how often its graph has each primitive."""
    graph, tolist = [], mx.array.tolist

    # DBRX picks its experts in Python, which evaluates the graph so far and drops it.
    def recording(x):
        graph.extend(primitives(x))
        return tolist(x)

    with mock.patch.object(mx.array, "tolist", recording):
        logits = model(tokens, cache=cache)
    return logits, Counter(graph + primitives(logits))


CHUNKS = [
    (mx.arange(length)[None] * 7 + step * 11) % VOCABULARY
    for step, length in enumerate((3, 1, 1, 1, 1, 1, 2, 1))
]
mx.eval(CHUNKS)


def finite(logits):
    """Some models rule tokens out with -inf."""
    return mx.where(mx.isinf(logits), 0, logits)


def decode(model):
    """The logits of a prompt, steps that wrap a sliding window, a chunk and a step, as one array.

    Also the primitives in the graph of the fourth step.
    """
    cache, logits = make_prompt_cache(model), []
    for step, tokens in enumerate(CHUNKS):
        if step == 4:
            new, launches = counted(model, tokens, cache)
        else:
            new = model(tokens, cache=cache)
        logits.append(new)
        mx.eval(new, [layer.state for layer in cache])
    return finite(mx.concatenate(logits, axis=1)), launches


def decode_without_a_cache(model):
    return finite(model(mx.concatenate(CHUNKS, axis=1)))


# A step at which to join, a prompt's length and the tokens to generate. Prompts of several lengths
# share a padded chunk, and some cross the edge of a block.
REQUESTS = ((0, 19, 4), (0, 5, 2), (2, 7, 5), (4, 4, 2))


def prompt_of(number, length):
    return [(7 * i + 5 * number) % VOCABULARY for i in range(length)]


def replies_to(number):
    """The same tokens, whatever the last bits of the logits are."""
    return (token % VOCABULARY for token in itertools.count(number, 13))


def replayed_difference(model, is_at_odds):
    """Over steps that cross into a second range of lengths, and verifying steps after them."""
    whole, cache, logits = (mx.arange(272)[None] * 7) % VOCABULARY, make_prompt_cache(model), []
    ends = 252, *range(253, 263), 264, 266, 268, 270, 272
    for start, end in itertools.pairwise((0, *ends)):
        logits.append(model(whole[:, start:end], cache=cache))
        mx.eval(logits[-1], [layer.state for layer in cache])
    got = mx.concatenate(logits[1:], axis=1)
    return 0 if is_at_odds else distance(finite(got), finite(model(whole)[:, 252:]))


def serve_without_a_cache(model, requests=REQUESTS):
    rows = []
    for number, (_, length, new) in enumerate(requests):
        tokens = [*prompt_of(number, length), *itertools.islice(replies_to(number), new - 1)]
        logits = model(mx.array([tokens]))[0, length - 1 :].astype(mx.float32)
        rows.append(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
    return finite(mx.concatenate(rows))


def serve(model, requests=REQUESTS, **options):
    """What mlx-lm's own batching gives requests that join and leave, as one array of logprobs."""

    def sampler(number):
        tokens = replies_to(number)
        return lambda _: mx.array([next(tokens)], mx.uint32)

    defaults = {"prefill_step_size": 8, "stream": mx.default_stream(mx.default_device())}
    generator = BatchGenerator(model, **defaults | options)
    logprobs = [[] for _ in requests]
    for step in range(100):
        for number, (joins, length, new) in enumerate(requests):
            if joins == step:
                generator.insert([prompt_of(number, length)], [new], samplers=[sampler(number)])
        for response in generator.next()[1]:
            logprobs[response.uid].append(response.logprobs)
        if all(len(got) == new for got, (*_, new) in zip(logprobs, requests, strict=True)):
            return finite(mx.stack([row for rows in logprobs for row in rows]))
    raise AssertionError("The requests did not finish.")


@dataclass
class Outcome:
    report: object
    graph: Counter
    difference: float  # The largest, as a share of the largest logit.
    sparse: int = 0
    device: object = field(default_factory=mx.default_device)

    @property
    def launches(self):
        return self.graph["RopeCache"]

    def is_borne_out(self):
        """Whether the graph of a step has what the report promises."""
        report, graph = self.report, self.graph
        gathered = set(report.paged) - set(report.attention)
        # On a GPU, one sequence in a dense cache keeps stock attention.
        ours = [path for path in report.attention if self.device == mx.cpu or path in report.paged]
        # A looped model runs each layer several times, and a sparse layer has a second cache.
        applied = report.rules["rope_cache"], report.rules["attention"]
        layers = {"experts": "Experts", "route": "Route", "gated_delta": "GatedDelta"}
        return (
            all(graph[node] == report.rules[rule] for rule, node in layers.items())
            and (self.launches - self.sparse, graph["PagedAttention"] + self.sparse) == applied
            and all(
                n >= len(own) and bool(n) == bool(own)
                for n, own in zip(applied, (report.fused, ours), strict=True)
            )
            and (graph["GatherRows"] > 0) == bool(report.paged and (gathered or self.sparse))
        )

    def is_right(self, name=None):
        return self.difference < TOLERANCES.get(name, TOLERANCE) and self.is_borne_out()


def summary(plain, paged, compiled):
    """The cells of a row of the table."""

    def cell(yes, no, without):
        reasons = "; ".join(sorted(set(no.values())))
        if yes:
            return "Some layers" if reasons else "Yes"
        return f"No: {reasons or without}"

    report, nothing = paged.report, "it has no attention module"
    return (
        cell(plain.report.fused, plain.report.skipped, nothing),
        cell(report.paged, report.not_paged, nothing),
        cell(report.attention, report.stock_attention, nothing),
    )


def layer_cells(report):
    """Whether its experts, their routers and its gated delta layers are fused, if it has any."""

    def cell(rule):
        if report.rules[rule]:
            return "Yes"
        return f"No: {why}" if (why := report.left_to_stock.get(rule)) else ""

    return tuple(map(cell, ("experts", "route", "gated_delta")))


def outcomes(model, batches=False, sparse=0, is_at_odds=False):
    """Of plain, paged and compiled accelerate. With `batches`, a paged model serves one too."""
    expected = decode(model)[0] if is_at_odds else decode_without_a_cache(model)
    if batches:
        alone = {"prefill_batch_size": 1, "completion_batch_size": 1}
        served = serve(model, **alone) if is_at_odds else serve_without_a_cache(model)
        mx.eval(served)
    for paged, compile in ((False, False), (True, False), (True, True)):
        report = mlx_fused.accelerate(model, paged=paged, compile=compile)
        got, graph = decode(model)
        difference = distance(got, expected)
        if batches and paged:
            difference = max(difference, distance(serve(model), served))
        if compile and not report.not_compiled:
            difference = max(difference, replayed_difference(model, is_at_odds))
            assert (report.replay.traces > 2, report.not_compiled) == (True, None)
        yield Outcome(report, graph, difference / mx.abs(expected).max().item(), sparse)


def check(model):
    return next(outcomes(model, is_at_odds=True))


def check_architecture(name):
    model = build(name)
    batches = can_batch(model) and name not in NO_BATCHES
    # Rounding its keys would blow the last bits of any fused op up to a hundredth of the logits.
    rounding = {f"_fake_quant_fp{bits}": lambda x, *_, **__: x for bits in (4, 8)}
    module = sys.modules[type(model).__module__]
    with mock.patch.multiple(module, **rounding) if name == "deepseek_v41" else nullcontext():
        return list(outcomes(model, batches, SPARSE.get(name, 0), name in AT_ODDS))


def table(checked):
    """What follows the marker in docs/models.md."""
    rows, layers, replays = {}, {}, {}
    for name, entry in CHECKPOINTS.items():
        cells = (
            summary(*checked[name]) if name in TRIED else (f"Not tried: {NOT_TRIED[name]}", "", "")
        )
        is_published = entry["source"].startswith(("config.json", "quoted"))
        is_alone = name in TRIED and checked[name][1].report.no_batches
        marks = "†" * (not is_published) + "‡" * (name in AT_ODDS) + "§" * bool(is_alone)
        rows.setdefault(" | ".join(cells), []).append(name + marks)
        if name in TRIED and any(cells := layer_cells(checked[name][1].report)):
            layers.setdefault(" | ".join(cells), []).append(name)
        if name in TRIED and (why := checked[name][2].report.not_compiled):
            why = why.partition(" raised ")[0] + " raises" * (" raised " in why)
            why += ", so its batches run one sequence at a time" * ("several lengths" in why)
            replays.setdefault(why, []).append(name)

    def lines_of(grouped):
        largest_first = sorted(grouped.items(), key=lambda row: (-len(row[1]), row[0]))
        return (f"| {text} | {len(own)} | {', '.join(own)} |" for text, own in largest_first)

    lines = [
        f"\nWith mlx-lm {mlx_lm.__version__}:\n",
        "| fused | paged | our attention, when paged | count | architectures |",
        "| --- | --- | --- | --- | --- |",
        *lines_of(rows),
        "\nOf those with experts or gated delta layers:\n",
        "| experts | their router | gated delta layers | count | architectures |",
        "| --- | --- | --- | --- | --- |",
        *lines_of(layers),
        "\nWith `compile=True`, all replay their steps but these:\n",
        "| why not | count | architectures |",
        "| --- | --- | --- |",
        *lines_of(replays),
        "\nA name with a slash is a further checkpoint whose attention differs. "
        "`tests/checkpoints.json` names\neach checkpoint and the source of its settings. "
        "† marks settings that are a config class's defaults, or\nmade up, "
        "because no published `config.json` was found.",
        "\n‡ marks a model that can give other logits with mlx-lm's cache than without one, even "
        "for one sequence. We cannot\nmend that, so it is compared with stock mlx-lm instead. § "
        "marks one whose batches\n[run one sequence at a time](paged.md#batches-are-right).",
    ]
    return "\n".join(lines) + "\n"


def main(chosen):
    checked = {}
    for name in chosen or TRIED:
        both = checked[name] = check_architecture(name)
        print(
            f"{name}: off by {max(one.difference for one in both):.0e}.", *summary(*both), sep=" | "
        )
    if wrong := [
        name for name, both in checked.items() if not all(one.is_right(name) for one in both)
    ]:
        sys.exit(f"Wrong logits, or a report that the graph does not bear out: {wrong}")
    if not chosen:
        prose = DOCS.read_text("utf-8").partition(MARKER)[0]
        DOCS.write_text(prose + MARKER + table(checked), "utf-8")


if __name__ == "__main__":
    with mx.stream(mx.cpu):
        main(sys.argv[1:])
