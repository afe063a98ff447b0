"""Rules see only the graph. They match whoever built it, and every array keeps its value."""

import inspect
import threading

import mlx.core as mx
import mlx.nn as nn
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx.utils import tree_flatten
from mlx_lm.models.cache import KVCache, make_prompt_cache, trim_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers

from architectures import decode, decode_without_a_cache, serve, serve_without_a_cache
from helpers import address, distance, normal, primitives, same_bits
from mlx_fused import accelerate
from paged_caches import WINDOWED
from small_models import LAYERS, assert_close, pair, small, tokens

SIZE = 32


class Memory:
    """It shares no name with one of mlx-lm's caches."""

    def __init__(self):
        self.banks, self.fill = [mx.zeros((1, 2, 24, SIZE)) for _ in "kv"], 0

    def push(self, *new):
        start, self.fill = self.fill, self.fill + new[0].shape[2]
        for bank, rows in zip(self.banks, new, strict=True):
            bank[:, :, start : self.fill] = rows
        return [bank[:, :, : self.fill] for bank in self.banks]


def turn(x, offset, **changes):
    options = {"dims": SIZE, "traditional": False, "base": 1e4, "scale": 1.0} | changes
    return mx.fast.rope(x, options.pop("dims"), offset=offset, **options)


def usual(q, k, v, gain, at):
    return *(turn(mx.fast.rms_norm(x, gain, 1e-2), at) for x in (q, k)), v


class Mixer(nn.Module):
    def __init__(self, prepare):
        super().__init__()
        self.ins, self.out = [nn.Linear(16, n * SIZE) for n in (4, 2, 2)], nn.Linear(4 * SIZE, 16)
        self.gain, self.prepare = 1 + normal(SIZE) / 4, prepare

    def __call__(self, x, memory):
        heads = (mx.unflatten(one(x), -1, (-1, SIZE)).swapaxes(1, 2) for one in self.ins)
        q, k, v = self.prepare(*heads, self.gain, memory.fill)
        out = mx.fast.scaled_dot_product_attention(q, *memory.push(k, v), scale=0.2, mask="causal")
        return x + self.out(out.swapaxes(1, 2).flatten(2))


class Net(nn.Module):
    def __init__(self, prepare=usual, depth=2):
        super().__init__()
        mx.random.seed(0)
        self.words, self.stack = nn.Embedding(100, 16), [Mixer(prepare) for _ in range(depth)]
        mx.eval(self.parameters())

    def make_cache(self):
        return [Memory() for _ in self.stack]

    def __call__(self, ids, cache):
        x = self.words(ids)
        for mixer, memory in zip(self.stack, cache, strict=True):
            x = mixer(x, memory)
        return x


def run(model):
    """The outputs of a few calls, and the primitives of the last."""
    cache, outputs = model.make_cache(), []
    for step, length in enumerate((3, 1, 2, 1)):
        mx.eval(outputs)
        outputs.append(model(tokens(1, length, step), cache))
    return mx.concatenate(outputs, axis=1), primitives(outputs[-1])


def fused_if_right(prepare):
    accelerate(model := Net(prepare))
    got, graph = run(model)
    assert_close(got, run(Net(prepare))[0])
    return graph


def test_model_with_its_own_names_and_cache_and_a_bare_rope_fuses(backend):
    report = accelerate(model := Net())
    got, graph = run(model)
    assert report.fused == report.attention == ["stack.0", "stack.1"]
    assert graph.count("RopeCache") == report.rules["rope_cache"] == 2
    assert not {"RMSNorm", "Rsqrt", "RoPE", "Cos", "SliceUpdate"} & set(graph)
    assert_close(got, run(Net())[0])


def biased(shape):
    """The projections add such a bias in a node of its own, as quantized ones do."""
    model = Net()
    for mixer in model.stack:
        for index, own in enumerate(mixer.ins):
            bias = normal(*shape(len(own.weight)), seed=index)
            mixer.ins[index] = nn.Sequential(own, lambda x, bias=bias: x + bias)
    return model


@pytest.mark.parametrize(
    ("shape", "folds"),
    [(lambda n: [n], True), (lambda n: [1], False), (lambda n: [1, n], False)],
    ids=["for each feature", "one for all", "two axes"],
)
def test_bias_of_a_projection_joins_the_fused_op(backend, shape, folds):
    accelerate(model := biased(shape))
    got, graph = run(model)
    assert graph.count("RopeCache") == 2
    assert graph.count("Add") - run(Net(depth=0))[1].count("Add") == (2 if folds else 8)
    assert_close(got, run(biased(shape))[0])


def norm_over(x, axis, eps=1e-2, root=mx.rsqrt):
    return x * root(x.square().mean(axis, keepdims=True) + eps)


def both(change):
    return lambda q, k, v, gain, at: (change(q, gain, at), change(k, gain, at), v)


def on_keys(**changes):
    return lambda q, k, v, gain, at: (
        turn(q, at),
        turn(k, changes.get("offset", at), **{n: x for n, x in changes.items() if n != "offset"}),
        v,
    )


# What nearly is the usual layer, and whether its rotations and writes are still one op.
NEAR_MISSES = {
    "two epsilons": (
        lambda q, k, v, w, at: (
            turn(mx.fast.rms_norm(q, w, 1e-2), at),
            turn(mx.fast.rms_norm(k, w, 0.5), at),
            v,
        ),
        True,
    ),
    "a norm on the keys alone": (
        lambda q, k, v, w, at: (turn(q, at), turn(mx.fast.rms_norm(k, w, 0.5), at), v),
        True,
    ),
    "a norm over the heads": (both(lambda x, w, at: turn(norm_over(x, 1) * w, at)), True),
    "a norm without its root": (
        both(lambda x, w, at: turn(norm_over(x, -1, root=mx.reciprocal) * w, at)),
        True,
    ),
    "the weight first": (both(lambda x, w, at: turn(w * norm_over(x, -1), at)), True),
    "a weight for each head": (
        both(lambda x, w, at: turn(norm_over(x, -1) * x[:1, :, :1, :1], at)),
        True,
    ),
    "a layer norm": (both(lambda x, w, at: turn(mx.fast.layer_norm(x, w, None, 1e-2), at)), True),
    "a gain": (both(lambda x, w, at: turn(1.5 * x, at)), True),
    "a gain on more than rotates": (both(lambda x, w, at: turn(1.5 * x, at, dims=16)), True),
    "a gain on less than rotates": (
        both(lambda x, w, at: turn(x.at[..., :16].multiply(1.5), at)),
        True,
    ),
    "a gain on the last features": (
        both(lambda x, w, at: turn(x.at[..., 16:].multiply(1.5), at, dims=16)),
        True,
    ),
    "a sum in the place of a gain": (
        both(lambda x, w, at: turn(x.at[..., :16].add(1.5), at, dims=16)),
        True,
    ),
    "values that are the rotated keys": (
        lambda q, k, v, w, at: (turn(q, at), k := turn(k, at), k),
        True,
    ),
    "a weighted norm after RoPE": (
        both(lambda x, w, at: mx.fast.rms_norm(turn(x, at), w, 1e-2)),
        False,
    ),
    "two gains": (lambda q, k, v, w, at: (turn(1.5 * q, at), turn(2 * k, at), v), False),
    "another base": (on_keys(base=500.0), False),
    "another scale": (on_keys(scale=0.5), False),
    "other pairs": (on_keys(traditional=True), False),
    "fewer features": (on_keys(dims=16), False),
    "another offset": (on_keys(offset=50), False),
    "values made of the rotated queries": (
        lambda q, k, v, w, at: (q := turn(q, at), turn(k, at), v + q[:, :2]),
        False,
    ),
    "keys made of the rotated queries": (
        lambda q, k, v, w, at: (q := turn(q, at), turn(k + q[:, :2], at), v),
        False,
    ),
}


@pytest.mark.parametrize(("prepare", "fuses"), NEAR_MISSES.values(), ids=NEAR_MISSES.keys())
def test_layer_that_is_nearly_the_pattern_keeps_its_values(device, prepare, fuses):
    assert fused_if_right(prepare).count("RopeCache") == 2 * fuses


WRITES = {
    "in reverse": lambda bank, a, b, x: bank.__setitem__(
        (..., slice(b - 1, a - 1 if a else None, -1), slice(None)), x
    ),
    "to one head": lambda bank, a, b, x: bank.__setitem__(
        (slice(None), slice(1), slice(a, b)), x[:, :1]
    ),
    "of half of the features": lambda bank, a, b, x: bank.__setitem__(
        (..., slice(a, b), slice(16)), x[..., :16]
    ),
    "that adds": lambda bank, a, b, x: bank.__setitem__(
        slice(None), (bank + 1).at[:, :, a:b].add(x)
    ),
    "to every other row": lambda bank, a, b, x: bank.__setitem__(
        (..., slice(a, 2 * b - a, 2), slice(None)), x
    ),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES.keys())
def test_write_that_is_nearly_the_pattern_keeps_its_values(device, monkeypatch, write):
    def push(self, *new):
        start, self.fill = self.fill, self.fill + new[0].shape[2]
        for bank, rows in zip(self.banks, new, strict=True):
            write(bank, start, self.fill, rows)
        return [bank[:, :, : self.fill] for bank in self.banks]

    monkeypatch.setattr(Memory, "push", push)
    fused_if_right(usual)


@pytest.mark.parametrize("moved", ["the norm", "the queries", "the keys", "both"])
@pytest.mark.parametrize("where", ["stream", "device"])
def test_ops_on_another_stream_stay_out_of_the_fused_one(device, moved, where):
    if where == "device" and device == "cpu":
        pytest.skip("there is no other device")
    other = mx.new_stream(mx.default_device()) if where == "stream" else mx.cpu

    def prepare(q, k, v, gain, at):
        q, k = (
            mx.fast.rms_norm(x, gain, 1e-2, stream=other if moved == "the norm" else None)
            for x in (q, k)
        )
        streams = (
            other if moved in (name, "both") else None for name in ("the queries", "the keys")
        )
        return *(turn(x, at, stream=s) for x, s in zip((q, k), streams, strict=True)), v

    graph = fused_if_right(prepare)
    assert graph.count("RopeCache") == 2 * (moved == "the norm")
    assert graph.count("RMSNorm") + graph.count("Rsqrt") == 4


def test_whoever_holds_an_array_from_inside_a_match_gets_its_stock_value(device):
    def held_by(model):
        def prepare(q, k, v, gain, at):
            normed = [mx.fast.rms_norm(x, gain, 1e-2) for x in (q, k)]
            rotated = [turn(x, at) for x in normed]
            held.extend([q, k, v, *normed, *rotated])
            return *rotated, v

        held, cache = [], model.make_cache()
        for mixer in model.stack:
            mixer.prepare = prepare
        for step, length in enumerate((3, 1, 1)):
            held += [cache[0].banks[0][:], cache[1].banks[1][:, :1]]
            out = model(tokens(1, length, step), cache)
            launches = primitives(out).count("RopeCache")
            mx.eval(out)
        return held, launches

    accelerate(model := Net())
    (got, launches), (expected, _) = held_by(model), held_by(Net())
    assert launches == 2
    assert max(map(distance, got, expected)) < 1e-4


@given(st.lists(st.integers(0, 6), max_size=3), st.sampled_from([mx.eval, mx.async_eval]))
def test_evaluating_any_part_of_a_layer_early_changes_no_value(device, early, evaluate):
    def prepare(q, k, v, gain, at):
        normed = [mx.fast.rms_norm(x, gain, 1e-2) for x in (q, k)]
        rotated = [turn(x, at) for x in normed]
        evaluate([(q, k, v, *normed, *rotated)[index] for index in early])
        return *rotated, v

    accelerate(model := Net(prepare), tune=False)
    assert_close(run(model)[0], run(Net())[0])


@pytest.mark.parametrize("paged", [False, True])
def test_layers_that_evaluate_their_results_still_fuse(device, paged):
    def evaluated(x):
        graphs.append(primitives(x))
        mx.eval(x)
        return x

    graphs, (stock, model) = [], pair("qwen3", {"paged": paged})
    for layer in model.layers:
        layer.mlp = nn.Sequential(layer.mlp, evaluated)
    assert_close(decode(model)[0], decode_without_a_cache(stock))
    assert [graph.count("RopeCache") for graph in graphs[-LAYERS:]] == [1] * LAYERS


def with_lora(model):
    mx.random.seed(1)
    linear_to_lora_layers(model, LAYERS, {"rank": 2, "scale": 1.0, "dropout": 0.0})
    for name, module in model.named_modules():
        if "lora_b" in module:
            module.lora_b = normal(*module.lora_b.shape, seed=len(name)) / 4


def with_mixed_widths(model):
    widths = {"q_proj": 8, "k_proj": 4, "v_proj": 6, "o_proj": 3, "up_proj": 2}
    nn.quantize(
        model,
        class_predicate=lambda path, _: (
            (bits := widths.get(path.split(".")[-1])) and {"bits": bits, "group_size": 32}
        ),
    )


def with_float32_norms(model, names=("q_norm", "k_norm")):
    model.set_dtype(mx.float16)
    for path, module in model.named_modules():
        if path.endswith(names):
            module.set_dtype(mx.float32)


@pytest.mark.parametrize(
    ("change", "tolerance"),
    [
        (with_lora, 1e-4),
        (with_mixed_widths, 1e-4),
        (with_float32_norms, 4e-3),
        (lambda model: with_float32_norms(model, "norm"), 4e-3),
    ],
    ids=["LoRA", "mixed widths", "float32 head norms", "float32 norms"],
)
@pytest.mark.parametrize("paged", [False, True], ids=["plain", "paged"])
def test_adapters_and_mixed_types_are_right(device, change, tolerance, paged):
    change(model := small())
    expected = serve_without_a_cache(model)
    assert len(accelerate(model, paged=paged).paged) == LAYERS * paged
    assert_close(serve(model), expected, tolerance)


@pytest.mark.parametrize("paged", [False, True])
def test_model_is_right_with_compilation_turned_off(device, paged):
    mx.disable_compile()
    try:
        stock, model = pair("llama", {"paged": paged}, **WINDOWED)
        got, graph = decode(model)
        assert_close(got, decode_without_a_cache(stock))
    finally:
        mx.enable_compile()
    assert graph["RopeCache"] == LAYERS


def test_transforms_and_passes_without_a_cache_are_stock(device):
    def results(model):
        def with_cache(x):
            return model(None, cache=[KVCache() for _ in range(LAYERS)], input_embeddings=x)

        x = normal(2, 1, 3, 128)
        gradients = nn.value_and_grad(model, lambda: model(tokens(1, 5)).square().mean())()[1]
        return [
            model(tokens(2, 5)),
            mx.grad(lambda x: with_cache(x).sum())(x[0]),
            mx.compile(with_cache)(x[0]),
            mx.vmap(lambda x: model.layers[0](x))(x),
            *(value for _, value in tree_flatten(gradients)),
        ]

    expected, got = map(results, pair())
    assert not {"RopeCache", "PagedAttention"} & set(primitives(*got))
    assert max(map(distance, got, expected)) < 1e-5


@pytest.mark.parametrize("hooked", [True, False], ids=["layer by layer", "all at once"])
def test_a_thousand_layers_fuse_in_one_graph_on_a_small_stack(hooked):
    def play():
        with mx.stream(mx.cpu):
            accelerate(model := Net(depth=1000 if hooked else 1))
            model.stack = model.stack if hooked else Net(depth=1000).stack
            out = model(tokens(1, 1), model.make_cache())
            counts.append(primitives(out).count("RopeCache"))

    counts, usual_size = [], threading.stack_size(512 << 10)
    try:
        (thread := threading.Thread(target=play)).start()
        thread.join()
    finally:
        threading.stack_size(usual_size)
    assert counts == [1000]


@pytest.mark.parametrize("entry", ["language model", "layers", "attention"])
@pytest.mark.parametrize("paged", [False, True])
def test_caller_may_enter_below_the_model(device, entry, paged):
    def step(model, ids, cache):
        if entry == "language model":
            return model.model(ids, cache)
        x = model.model.embed_tokens(ids)
        for layer, own in zip(model.layers, cache, strict=True):
            x = (layer if entry == "layers" else layer.self_attn)(x, "causal", own)
        return x

    def play(model):
        cache = make_prompt_cache(model)
        mx.eval(step(model, tokens(1, 20), cache))
        return step(model, tokens(1, 2), cache), cache

    (expected, _), (got, cache) = map(play, pair("qwen3", {"paged": paged}))
    assert primitives(got).count("RopeCache") == LAYERS
    assert_close(got, expected)
    assert not paged or cache[0]._batch is cache[1]._batch


@pytest.mark.parametrize("trim", [0, 1], ids=["a full window", "a rejected draft"])
def test_cache_keeps_its_buffer_wherever_a_stock_one_does(device, trim):
    model = pair("llama", None, **{} if trim else WINDOWED)[1]
    cache, addresses = make_prompt_cache(model), []
    for length in (40, 1, 1, 1, 1):
        trim_prompt_cache(cache, trim * (length == 1))
        logits = model(tokens(1, length), cache=cache)
        graph = primitives(logits)
        mx.eval(logits)
        mx.synchronize()
        addresses.append(address(cache[0].keys))
    assert (graph.count("RopeCache"), graph.count("Full")) == (LAYERS, 0)
    assert len(set(addresses[1:])) == 1


def test_model_keeps_its_signature_and_stock_functions_are_back_after_a_step():
    functions, (stock, model) = (mx.fast.rope, mx.fast.scaled_dot_product_attention), pair()
    assert inspect.signature(model.__call__) == inspect.signature(stock.__call__)
    assert same_bits(model(tokens(1, 17)), stock(tokens(1, 17)))
    assert (mx.fast.rope, mx.fast.scaled_dot_product_attention) == functions
