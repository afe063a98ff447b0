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
from dataclasses import dataclass, field
from importlib.util import find_spec
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.models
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

# Stock mlx-lm raises on a batch of different lengths: it takes the offset for an int, or gives the
# mask too few axes.
NO_BATCH = ("gemma2", "gpt_bigcode", "internlm2", "internlm3", "phi3small")
# Stock mlx-lm lets a prompt's padding into their recurrent state, so their prompts get none.
NO_PADDING = ("baichuan_m1", "jamba")
# The layers that make a mask of their own once a sequence is long, which it is here.
SPARSE = {"minimax_m3_vl": 1}

if OLD_MLX_LM:
    NO_BATCH += ("afm7", "gemma3n")
    NO_PADDING += ("falcon_h1",)
    for name in CHECKPOINTS:
        if not find_spec(f"mlx_lm.models.{architecture(name)}"):
            NOT_TRIED[name] = "this mlx-lm does not have it"
        elif architecture(name) in ("llama4", "phi3small"):
            NOT_TRIED[name] = "this mlx-lm itself fails on it, at this size"
TRIED = [name for name in CHECKPOINTS if name not in NOT_TRIED]

DOCS = ROOT / "docs/models.md"
MARKER = "<!-- tests/architectures.py writes the rest. -->\n"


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


def decode(model):
    """The logits of a prompt, steps that wrap a sliding window, a chunk and a step, as one array.

    Also the primitives in the graph of the fourth step.
    """
    cache, logits = make_prompt_cache(model), []
    for step, length in enumerate((3, 1, 1, 1, 1, 1, 2, 1)):
        tokens = (mx.arange(length)[None] * 7 + step * 11) % VOCABULARY
        if step == 4:
            new, launches = counted(model, tokens, cache)
        else:
            new = model(tokens, cache=cache)
        logits.append(new)
        mx.eval(new, [layer.state for layer in cache])
    # Some models rule tokens out with -inf.
    logits = mx.concatenate(logits, axis=1)
    return mx.where(mx.isinf(logits), 0, logits), launches


# A step at which to join, a prompt's length and the tokens to generate. Prompts of several lengths
# share a padded chunk, and some cross the edge of a block.
REQUESTS = ((0, 19, 4), (0, 5, 2), (2, 7, 5), (4, 4, 2))


def serve(model, requests=REQUESTS, **options):
    """What mlx-lm's own batching gives requests that join and leave, as one array of logprobs."""

    def sampler(number):
        # The same tokens, whatever the last bits of the logits are.
        tokens = itertools.count(number, 13)
        return lambda _: mx.array([next(tokens) % VOCABULARY], mx.uint32)

    defaults = {"prefill_step_size": 8, "stream": mx.default_stream(mx.default_device())}
    generator = BatchGenerator(model, **defaults | options)
    logprobs = [[] for _ in requests]
    for step in range(100):
        for number, (joins, length, new) in enumerate(requests):
            if joins == step:
                prompt = [(7 * i + 5 * number) % VOCABULARY for i in range(length)]
                generator.insert([prompt], [new], samplers=[sampler(number)])
        for response in generator.next()[1]:
            logprobs[response.uid].append(response.logprobs)
        if all(len(got) == new for got, (*_, new) in zip(logprobs, requests, strict=True)):
            logprobs = mx.stack([row for rows in logprobs for row in rows])
            return mx.where(mx.isinf(logprobs), 0, logprobs)
    raise AssertionError("The requests did not finish.")


@dataclass
class Outcome:
    report: object
    graph: Counter
    difference: float  # The largest, as a share of the largest logit.
    passes: int = 1  # A looped model runs its layers several times in a step.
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
        on_cpu = self.device == mx.cpu
        ours = [path for path in report.attention if on_cpu or path in report.paged]
        return (
            self.launches == self.passes * len(report.fused)
            and graph["PagedAttention"] == self.passes * len(ours) - self.sparse
            and (graph["GatherRows"] > 0) == bool(report.paged and (gathered or self.sparse))
        )

    def is_right(self, name=None):
        return self.difference < TOLERANCES.get(name, TOLERANCE) and self.is_borne_out()


def summary(plain, paged):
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


def outcomes(model, serving=None, sparse=0):
    """Of plain and then of paged accelerate. With `serving`, the options of a batch, in one too."""
    passes = max(1, len(make_prompt_cache(model)) // len(model.layers))
    expected, _ = decode(model)
    served = serving and serve(model, **serving)
    for paged in (False, True):
        report = mlx_fused.accelerate(model, paged=paged)
        got, graph = decode(model)
        difference = distance(got, expected)
        if serving:
            difference = max(difference, distance(serve(model, **serving), served))
        yield Outcome(report, graph, difference / mx.abs(expected).max().item(), passes, sparse)


def check(model):
    return next(outcomes(model))


def check_architecture(name):
    model, serving = build(name), {"prefill_batch_size": 1 if name in NO_PADDING else 8}
    batches = can_batch(model) and name not in NO_BATCH
    return list(outcomes(model, serving if batches else None, SPARSE.get(name, 0)))


def table(checked):
    """What follows the marker in docs/models.md."""
    rows = {}
    for name, entry in CHECKPOINTS.items():
        cells = (
            summary(*checked[name]) if name in TRIED else (f"Not tried: {NOT_TRIED[name]}", "", "")
        )
        is_published = entry["source"].startswith(("config.json", "quoted"))
        rows.setdefault(" | ".join(cells), []).append(name if is_published else f"{name}†")
    largest_first = sorted(rows.items(), key=lambda row: (-len(row[1]), row[0]))
    lines = [
        f"\nWith mlx-lm {mlx_lm.__version__}:\n",
        "| fused | paged | our attention, when paged | count | architectures |",
        "| --- | --- | --- | --- | --- |",
        *(f"| {text} | {len(own)} | {', '.join(own)} |" for text, own in largest_first),
        "\nA name with a slash is a further checkpoint whose attention differs. "
        "`tests/checkpoints.json` names\neach checkpoint and the source of its settings. "
        "† marks settings that are a config class's defaults, or\nmade up, "
        "because no published `config.json` was found.",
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
