"""The rules for experts, routers, norms and the CPU's products, with their near misses."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_map
from mlx_lm.models.switch_layers import SwitchGLU
from mlx_lm.tuner.utils import linear_to_lora_layers

from architectures import build, decode, decode_without_a_cache
from helpers import normal, primitives
from mlx_fused import accelerate, restore
from small_models import assert_close, tokens
from versions import skip_old_mlx_lm

WIDTH, EXPERTS, TOP_K = 64, 8, 2


def best(scores, k=TOP_K):
    return mx.stop_gradient(mx.argpartition(-scores, k - 1, axis=-1)[..., :k])


def taken(scores, indices):
    return mx.take_along_axis(scores, indices, axis=-1)


def usual_router(logits):
    scores = mx.softmax(logits, axis=-1)
    weights = taken(scores, indices := best(scores))
    return indices, weights / weights.sum(-1, keepdims=True)


def usual_sum(outputs, weights):
    return (outputs * weights[..., None]).sum(-2)


def usual_activation(up, gate):
    return nn.silu(gate) * up


def usual_ending(block, x, normed, y):
    return x + (y + mx.sigmoid(block.share(normed)) * block.shared(normed))


USUAL = {
    "router": usual_router,
    "combine": usual_sum,
    "activation": usual_activation,
    "ending": usual_ending,
}


class Block(nn.Module):
    def __init__(self, parts):
        super().__init__()
        vars(self)["parts"] = USUAL | parts
        self.norm, self.router = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, EXPERTS)
        self.experts = SwitchGLU(WIDTH, 32, EXPERTS, self.parts["activation"], bias=True)
        self.mlp = [nn.Linear(WIDTH, 96), nn.Linear(WIDTH, 96), nn.Linear(96, WIDTH)]
        self.share = nn.Linear(WIDTH, 1)

    def shared(self, x):
        return self.mlp[2](self.parts["activation"](self.mlp[0](x), self.mlp[1](x)))

    def __call__(self, x):
        indices, weights = self.parts["router"](self.router(normed := self.norm(x)))
        y = self.parts["combine"](self.experts(normed, indices), weights)
        return self.parts["ending"](self, x, normed, y)


class Net(nn.Module):
    def __init__(self, depth=2, **parts):
        super().__init__()
        mx.random.seed(0)
        self.words, self.layers = nn.Embedding(100, WIDTH), [Block(parts) for _ in range(depth)]
        self.update(tree_map(lambda x: x + mx.random.normal(x.shape) / 8, self.parameters()))
        mx.eval(self.parameters())

    def __call__(self, ids, cache=None):
        x = self.words(ids)
        for layer in self.layers:
            x = layer(x)
        return x


def fused_if_right(model, shape=(2, 2), tolerance=1e-4):
    """How many layers of experts, and how many routers, the graph has fused. Also the graph."""
    mx.eval(expected := model(tokens(*shape)))
    accelerate(model, tune=False)
    graph = primitives(got := model(tokens(*shape)))
    assert_close(got, expected, tolerance)
    return (graph.count("Experts"), graph.count("Route")), graph


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (1, 16)])
def test_layer_of_experts_becomes_its_norm_two_products_and_our_two_ops(backend, shape):
    counts, graph = fused_if_right(Net(), shape)
    assert counts == (2, 2)
    assert graph.count("AddMM") == 4
    assert not {"GatherMM", "Softmax", "ArgPartition", "Sigmoid"} & set(graph)


def test_tokens_that_mlx_lm_sorts_by_expert_are_fused_and_a_prompt_is_not(device):
    def router(logits):
        return (indices := best(logits, 5)), mx.softmax(taken(logits, indices), axis=-1)

    counts, graph = fused_if_right(Net(router=router), (2, 7))
    assert (counts, "ArgSort" in graph) == ((2, 2), False)
    assert fused_if_right(Net(), (1, 200))[0] == (0, 0)


def once(score, choose=best, weigh=lambda x: x):
    def router(logits):
        indices = choose(scores := score(logits))
        return indices, weigh(taken(scores, indices))

    return router


def biased_groups(rank, fill):
    def choose(scores):
        groups = mx.unflatten(scores + (normal(EXPERTS) / 8 - 0.6), -1, (4, 2))
        worst = mx.argpartition(rank(groups), 1, axis=-2)[..., :2, :]
        return best(mx.put_along_axis(groups, worst, mx.array(fill), axis=-2).flatten(-2))

    return choose


ROUTERS = {
    "sigmoid": once(mx.sigmoid, weigh=lambda w: 2.5 * w),
    "the last": once(mx.sigmoid, lambda x: mx.argpartition(x, -2, axis=-1)[..., -2:]),
    "one": once(mx.sigmoid, lambda x: best(x, 1), lambda w: w / w.sum(-1, keepdims=True)),
    "all": once(mx.sigmoid, lambda x: best(x, EXPERTS)),
    "an epsilon": once(mx.sigmoid, weigh=lambda w: w / (w.sum(-1, keepdims=True) + 0.5)),
    "a least sum": once(mx.sigmoid, weigh=lambda w: w / mx.maximum(w.sum(-1, keepdims=True), 1.6)),
    "root of softplus": once(lambda x: mx.sqrt(nn.softplus(x))),
    "groups that drop to zero": once(mx.sigmoid, biased_groups(lambda x: x.sum(-1, True), 0.0)),
    "groups that drop out": once(mx.sigmoid, biased_groups(lambda x: x.max(-1, True), -mx.inf)),
    "saturated": once(lambda x: mx.sigmoid(x + 25)),
    "NaN in a logit": once(lambda x: mx.sigmoid(x + mx.array([0, mx.nan] + [0] * 6))),
    "compiled": mx.compile(usual_router),
}
OTHER_ROUTERS = {
    "the worst": once(mx.sigmoid, lambda x: best(-x)),
    "the least": once(mx.sigmoid, lambda x: mx.argpartition(x, 1, axis=-1)[..., :2]),
    "the second and third": once(mx.sigmoid, lambda x: mx.argsort(-x, axis=-1)[..., 1:3]),
    "chosen by another score": once(mx.sigmoid, lambda x: best(mx.sin(9 * x))),
    "a bias for each token": once(mx.sigmoid, lambda x: best(x + normal(*x.shape))),
    "a bias that is broadcast with a gap": once(
        mx.sigmoid, lambda x: best((x.reshape(2, -1, 4) + normal(2, 1, 4)).reshape(x.shape))
    ),
    "softmax over the tokens": once(lambda x: mx.softmax(x, axis=1)),
    "inverse root of softplus": once(lambda x: mx.rsqrt(nn.softplus(x))),
    "a sum over the tokens": once(mx.sigmoid, weigh=lambda w: w / w.sum(-2, keepdims=True)),
    "a sum along the wrong axis": once(mx.sigmoid, weigh=lambda w: w / w.sum(-1)[:, None]),
    "the sum over each": once(mx.sigmoid, weigh=lambda w: w.sum(-1, keepdims=True) / w),
    "a division by the largest": once(mx.sigmoid, weigh=lambda w: w / w.max(-1, keepdims=True)),
    "weights in another order": once(mx.sigmoid, weigh=lambda w: w[::-1]),
    "a softmax of biased choices": once(
        lambda x: x, lambda x: best(x + normal(EXPERTS)), lambda w: mx.softmax(w, axis=-1)
    ),
    "groups by their worst": once(mx.sigmoid, biased_groups(lambda x: x.min(-1, True), 0.0)),
}


@pytest.mark.parametrize("name", [*ROUTERS, *OTHER_ROUTERS])
def test_router_is_fused_only_if_the_op_has_it(device, name):
    counts, _ = fused_if_right(Net(router=(ROUTERS | OTHER_ROUTERS)[name]))
    assert counts == (2, 2 * (name in ROUTERS))


@pytest.mark.parametrize("are_last", [False, True])
def test_ties_go_to_the_experts_that_stock_chooses(device, are_last):
    def router(logits):
        logits = mx.round(logits)
        indices = mx.argpartition(logits, -2, axis=-1)[..., -2:] if are_last else best(logits)
        return indices, mx.softmax(taken(logits, indices), axis=-1)

    assert fused_if_right(Net(router=router), (4, 4))[0] == (2, 2)


def clamped(up, gate, low=-0.5):
    gate = mx.minimum(gate, 0.3)
    return (mx.clip(up, low, 0.5) + 2) * (gate * mx.sigmoid(3 * gate))


def gelu(x, cube=3, clip=10):
    t = mx.clip(x, -clip, clip)
    return 0.5 * x * (1 + mx.tanh(0.8 * (t + 0.2 * t**cube)))


ACTIVATIONS = {
    "the other way round": lambda up, gate: gate * nn.silu(up),
    "clamped": clamped,
    "compiled": mx.compile(clamped, shapeless=True),
    "MLX's GELU": lambda up, gate: nn.gelu_approx(gate) * up,
    "a GELU with other constants": lambda up, gate: gelu(gate) * up,
    "the square of ReLU": lambda up, gate: nn.relu2(gate) * up,
    "no gate": lambda up, gate: nn.silu(up),
}
OTHER_ACTIVATIONS = {
    "the sigmoid of the other": lambda up, gate: gate * mx.sigmoid(up) * up,
    "the exact GELU": lambda up, gate: nn.gelu(gate) * up,
    "a GELU with a square": lambda up, gate: gelu(gate, cube=2) * up,
    "a GELU that is clipped early": lambda up, gate: gelu(gate, clip=0.5) * up,
    "clamped unevenly": lambda up, gate: clamped(up, gate, -0.1),
    "a sum": lambda up, gate: nn.silu(gate) + up,
    "scaled": lambda up, gate: nn.silu(gate) * (2 * up),
    "reversed features": lambda up, gate: nn.silu(gate) * up[..., ::-1],
    "rounded to 16 bits": lambda up, gate: nn.silu(gate) * up.astype(mx.bfloat16),
}


@pytest.mark.parametrize("name", [*ACTIVATIONS, *OTHER_ACTIVATIONS])
def test_activation_is_fused_only_if_the_op_has_it(device, name):
    model = Net(depth=1, activation=(ACTIVATIONS | OTHER_ACTIVATIONS)[name])
    assert fused_if_right(model)[0][0] == (name in ACTIVATIONS)
    assert ("experts" in accelerate(model, tune=False).left_to_stock) == (name not in ACTIVATIONS)


# With as many sequences as tokens and as choices, a wrong axis has the right size.
OTHER_SUMS = {
    "weights along the tokens": lambda y, w: (y * w.swapaxes(1, 2)[..., None]).sum(-2),
    "one weight for a token": lambda y, w: (y * w[..., :1, None]).sum(-2),
    "the first sequence's weights": lambda y, w: (y * w[:1, ..., None]).sum(-2),
    "the first token's weights": lambda y, w: (y * w[:, :1, :, None]).sum(-2),
    "a sum over the tokens": lambda y, w: (y * w[..., None]).sum(1),
    "the largest": lambda y, w: (y * w[..., None]).max(-2),
    "a division": lambda y, w: (y / w[..., None]).sum(-2),
    "no weights": lambda y, w: y.sum(-2),
}
ENDINGS = {
    "the residual alone": lambda block, x, normed, y: y + x,
    "the shared expert first": lambda block, x, normed, y: (block.shared(normed) + y) + x,
    "the residual first": lambda block, x, normed, y: (x + y) + block.shared(normed),
    "a shared expert of another input": lambda block, x, normed, y: x + (y + block.shared(x)),
    "a gate for each feature": lambda b, x, n, y: x + (y + mx.sigmoid(n) * b.shared(n)),
    "a gate for each sequence": lambda b, x, n, y: y + mx.sigmoid(b.share(n)[:, :1]) * b.shared(n),
    "a gate without its sigmoid": lambda b, x, n, y: x + (y + b.share(n) * b.shared(n)),
    "a residual for all tokens": lambda block, x, normed, y: y + x[:1, :1],
    "a difference": lambda block, x, normed, y: x - y,
    "a sum that is used twice": lambda block, x, normed, y: (x + y) * mx.tanh(y),
}


@pytest.mark.parametrize("name", OTHER_SUMS)
def test_sum_that_is_nearly_the_usual_one_keeps_its_value(device, name):
    assert fused_if_right(Net(combine=OTHER_SUMS[name]))[0][1] == 0


@pytest.mark.parametrize("name", ENDINGS)
def test_experts_are_fused_once_whatever_follows_them(device, name):
    counts, graph = fused_if_right(Net(ending=ENDINGS[name]))
    assert (counts, "GatherMM" in graph) == ((2, 2), False)


def test_input_that_is_repeated_is_not_taken_for_the_input_itself(device):
    def ending(block, x, normed, y):
        wide = mx.tile(normed, 2)
        return y + block.mlp[2](usual_activation(block.mlp[0](wide), block.mlp[1](wide)))

    def weigh(weights):
        return weights / mx.tile(weights, 2).sum(-1, keepdims=True)

    model = Net(depth=1, ending=ending, router=once(mx.sigmoid, weigh=weigh))
    model.layers[0].mlp[:2] = (nn.Linear(2 * WIDTH, 96).to_quantized(64, 4) for _ in range(2))
    assert fused_if_right(model, (1, 1), 5e-3)[0] == (1, 0)


def test_arrays_from_inside_a_match_keep_their_stock_values(device):
    held = []

    def keeping(function):
        return lambda *arrays: (held.append((*arrays, out := function(*arrays))), out)[1]

    parts = {name: keeping(USUAL[name]) for name in ("router", "combine", "activation")}
    mx.eval((model := Net(depth=1, **parts))(tokens(2, 2)))
    expected = [*held]
    accelerate(model, tune=False)
    held.clear()
    out = model(tokens(2, 2))
    assert "Experts" in primitives(out)
    mx.eval(out)
    tree_map(lambda got, stock: assert_close(got, stock, 1e-5), held, expected)


@pytest.mark.parametrize("part", ["router", "activation", "combine"])
def test_part_that_is_evaluated_or_on_another_stream_stays_stock(device, part):
    other = mx.new_stream(mx.default_device())

    def elsewhere(*arrays):
        with mx.stream(other):
            return USUAL[part](*arrays)

    def evaluated(*arrays):
        mx.eval(out := USUAL[part](*arrays))
        return out

    for change in (elsewhere, evaluated):
        counts, _ = fused_if_right(Net(depth=1, **{part: change}))
        assert counts == (part == "router", 0)


def test_rules_apply_without_mlx_s_compiler_and_not_under_a_transform(device):
    model = Net()
    mx.disable_compile()
    try:
        assert fused_if_right(model)[0] == (2, 2)
    finally:
        mx.enable_compile()

    def gradient():
        loss = nn.value_and_grad(model, lambda: model(tokens(1, 2)).square().mean())
        return loss()[1]["layers"][0]["experts"]["up_proj"]["weight"]

    ours = gradient()
    restore(model)
    assert_close(ours, gradient(), 1e-6)


def quantized(model, options):
    nn.quantize(model, class_predicate=lambda path, _: "experts." in path and options(path))
    return model


@pytest.mark.parametrize(
    "options",
    [{"group_size": 32, "bits": bits} for bits in (2, 3, 4, 5, 6, 8)]
    + [{"mode": mode, "group_size": None, "bits": None} for mode in ("mxfp4", "mxfp8", "nvfp4")],
    ids=lambda options: str(options.get("mode") or options["bits"]),
)
def test_every_format_of_mx_quantize_gives_what_its_dequantized_weights_do(device, options):
    model, plain = quantized(Net(), lambda _: options), Net()
    for ours, theirs in zip(model.layers, plain.layers, strict=True):
        for name in ("gate_proj", "up_proj", "down_proj"):
            one = ours.experts[name]
            parts = one.weight, one.scales, one.get("biases"), one.group_size, one.bits, one.mode
            theirs.experts[name].weight = mx.dequantize(*parts, dtype=mx.float32)
    assert accelerate(model, tune=False).rules["experts"] == 2
    assert_close(model(tokens(1, 3)), plain(tokens(1, 3)))


def test_each_projection_may_have_its_own_width(device):
    bits = {"gate_proj": 4, "up_proj": 8, "down_proj": 4}
    model = quantized(Net(), lambda path: {"group_size": 32, "bits": bits[path.rpartition(".")[2]]})
    assert fused_if_right(model, tolerance=5e-3)[0] == (2, 2)


@skip_old_mlx_lm("has no global scales")
def test_nvfp4_with_a_global_scale_is_left_to_stock_with_a_reason(device):
    if device == "cpu":
        pytest.skip("MLX has global scales only on a GPU")
    model = Net(depth=1)
    experts = model.layers[0].experts
    experts.up_proj = experts.up_proj.to_quantized(16, 4, "nvfp4", global_scale=True)
    assert "0 layers of experts fused; stock where its" in str(accelerate(model))


@pytest.mark.parametrize(
    ("key", "count"),
    [
        ("mlp.switch_mlp.up_proj", 0),
        ("mlp.switch_mlp.down_proj", 0),
        ("mlp.shared_expert.gate_proj", 2),
        ("mlp.gate", 2),
    ],
)
def test_lora_on_any_projection_keeps_its_effect(device, key, count):
    model = build("qwen2_moe")
    linear_to_lora_layers(model, 2, {"rank": 2, "scale": 20.0, "dropout": 0.0, "keys": [key]})
    for path, layer in model.eval().named_modules():
        if path.endswith(key):
            layer.lora_b = normal(*layer.lora_b.shape) / 8
    expected = decode_without_a_cache(model)
    assert accelerate(model, tune=False).rules["experts"] == count
    assert_close(decode(model)[0], expected)


def test_a_thousand_layers_are_all_fused():
    with mx.stream(mx.cpu):
        model = Net(depth=1, ending=lambda block, x, normed, y: x + 0.01 * y)
        model.layers *= 1000
        assert accelerate(model).rules.items() >= {"experts": 1000, "add_rms_norm": 999}.items()
        assert mx.isfinite(model(tokens(1, 1))).all()


def norm_after(add, **options):
    class Normed(Net):
        def __call__(self, ids, cache=None):
            x, gain = self.words(ids), self.layers[0].norm.weight
            total = add(x, mx.sin(x))
            weight = options.get("weight", lambda *_: gain)(total, gain)
            return total * mx.fast.rms_norm(total, weight, 0.1)

    return fused_if_right(Normed(depth=1))[1].count("AddRmsNorm")


def test_sum_and_norm_are_fused_only_where_that_keeps_both(device):
    assert norm_after(mx.add) == norm_after(lambda x, y: x + y[:1, :1]) == 1
    assert norm_after(mx.subtract) == norm_after(mx.add, weight=lambda *_: None) == 0
    assert norm_after(mx.add, weight=lambda total, gain: gain * total[0, 0]) == 0
    other = mx.new_stream(mx.default_device())
    assert norm_after(lambda x, y: mx.add(x, y, stream=other)) == 0
