"""A replayed step gives what the model's own code would, whatever has changed since its trace."""

import copy
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_map
from mlx_lm.generate import speculative_generate_step
from mlx_lm.models import qwen3
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers

from helpers import normal, primitives, same_bits
from mlx_fused import accelerate, cache_stats, restore
from mlx_fused._integrations.mlx_lm.replay import replayer
from paged_caches import KINDS, go_on, merged, prompted
from servers import logprobs_without_a_cache, shaken, words
from small_models import assert_close, small, tokens


def compiled(kind="dense", **options):
    """A stock model, its compiled twin, and what replay has done for that."""
    name, changes = KINDS[kind]
    model = small(name, **changes)
    report = accelerate(model, paged=True, compile=True, tune=False, **options)
    return small(name, **changes), model, report.replay


def decoded(model, whole, first, sizes=(1,), cache=None):
    """The logits of all tokens from `first` on."""
    cache, logits = cache or make_prompt_cache(model), []
    mx.eval(model(whole[:, :first], cache=cache))
    while first < whole.shape[1]:
        size = sizes[len(logits) % len(sizes)]
        logits.append(model(whole[:, first : first + size], cache=cache))
        mx.async_eval(logits[-1])
        first += size
    return mx.concatenate(logits, axis=1)


def assert_right(stock, model, length=20, first=8):
    whole = tokens(1, length)
    assert_close(decoded(model, whole, first), stock(whole)[:, first:], 1e-3)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_steps_are_right_while_pools_grow_and_windows_free_blocks(device, kind, rows):
    (stock, model, status), whole = compiled(kind), tokens(rows, 600)
    assert_close(decoded(model, whole, 3, (1, 4, 16)), stock(whole)[:, 3:], 1e-3)
    assert (status.why, status.traces, status.replayed_steps > 60) == (None, 9, True)


@pytest.mark.parametrize("kv_bits", [None, 4, 8])
@pytest.mark.parametrize("kind", ["dense", "windowed", "hybrid"])
def test_replayed_step_has_the_graph_and_the_bits_of_one_that_is_not(backend, kind, kv_bits):
    options = {"kv_bits": kv_bits, "kv_group_size": 32} if kv_bits else {}
    paged, model, status = compiled(kind, **options)
    accelerate(paged, paged=True, tune=False, **options)
    graphs, logits = [], []
    for one in (paged, model):
        batch = merged([prompted(one, length) for length in (30, 5)])
        mx.eval(go_on(one, batch, 0, steps=4, rows=2))
        logits.append(go_on(one, batch, 9, steps=1, rows=2))
        graphs.append(sorted(primitives(logits[-1])))
    assert (status.replayed_steps, graphs[0]) == (3, graphs[1])
    assert same_bits(*logits)


def test_python_of_the_model_runs_only_until_its_step_is_traced(monkeypatch):
    calls, stock = [], qwen3.MLP.__call__
    monkeypatch.setattr(qwen3.MLP, "__call__", lambda *a: (calls.append(0), stock(*a))[1])
    cache = prompted(model := compiled()[1], 5)
    go_on(model, cache, 0)
    calls.clear()
    mx.eval(go_on(model, cache, 0, steps=20))
    assert not calls


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_forks_copy_a_shared_block_and_pools_that_shrink_are_renumbered(device, kind):
    stock, model, status = compiled(kind)
    large, first = prompted(model, 3000 if kind == "dense" else 1500), prompted(model, 21)
    mx.eval(go_on(model, large, 0, steps=1))
    forks, full = [copy.deepcopy(first) for _ in range(3)], cache_stats(model)["pool_bytes"]
    for seed, fork in enumerate(forks):
        large = None if seed else large
        whole = mx.concatenate([tokens(1, 21), *(tokens(1, 1, seed + i) for i in range(6))], axis=1)
        assert_close(go_on(model, fork, seed, steps=6), stock(whole)[:, 21:], 1e-3)
    assert (cache_stats(model)["pool_bytes"] < full / 3, status.traces) == (True, 1)


@pytest.mark.parametrize("kind", ["windowed", "hybrid"])
def test_requests_that_join_and_leave_in_every_step_are_right_with_few_traces(device, kind):
    (stock, model, status), choose = compiled(kind), random.Random(0)
    requests = [(prompted(model, 2 + n % 9, n), tokens(1, 2 + n % 9, n), []) for n in range(64)]
    for step in range(150):
        chosen = choose.sample(range(64), choose.randint(1, 64 if step % 3 == 0 else 6))
        batch, new = merged([requests[n][0] for n in chosen]), tokens(len(chosen), 1, step)
        mx.eval(logits := model(new, cache=batch))
        for row, n in enumerate(chosen):
            _, whole, own = requests[n]
            whole = mx.concatenate([whole, new[row : row + 1]], axis=1)
            requests[n] = [layer.extract(row) for layer in batch], whole, [*own, logits[row]]
    for _, whole, own in requests[::8]:
        assert_close(mx.concatenate(own), stock(whole)[0, -len(own) :], 1e-3)
    assert (status.traces <= 12, status.replayed_steps > 60) == (True, True)


def test_traces_are_bounded_in_number_and_in_rate(monkeypatch):
    monkeypatch.setattr(replayer, "MOST_TRACES", 4)
    _, model, status = compiled()
    for rows in range(1, 41):
        cache = make_prompt_cache(model)
        mx.eval(go_on(model, cache, 0, steps=4, rows=rows))
    assert 16 <= status.traces <= 20
    assert len(vars(model)["_mlx_fused"].replayer._traces) == 4


@pytest.mark.parametrize("kind", ["dense", "windowed", "hybrid"])
def test_drafts_are_replayed_and_taken_back(device, kind):
    (stock, model, status), (_, draft, draft_status) = compiled(kind), compiled(kind)
    prompt, draft = words(10, 0), shaken(draft, 0.2)
    steps = speculative_generate_step(mx.array(prompt), model, draft, max_tokens=60)
    reply, logprobs, were_drafted = zip(*steps, strict=True)
    assert_close(mx.stack(logprobs), logprobs_without_a_cache(stock, prompt, list(reply)), 1e-3)
    assert 0 < sum(were_drafted) < 40
    assert min(status.replayed_steps, draft_status.replayed_steps) > 15


def with_lora(model):
    linear_to_lora_layers(model, 2, {"rank": 2, "scale": 20.0, "dropout": 0.0})
    for layer in model.eval().modules():
        if "lora_b" in layer:
            layer.lora_a, layer.lora_b = (
                normal(*layer[n].shape) / 20 for n in ("lora_a", "lora_b")
            )


def in_place(model):
    model.layers[0].mlp.up_proj.weight[:8] = 1.0


CHANGES = {
    "new weights": lambda model: model.update(tree_map(lambda x: 1.5 * x, model.parameters())),
    "a weight changed in place": in_place,
    "an adapter": with_lora,
    "quantized weights": lambda model: nn.quantize(model, 32, 8),
    "a RoPE's base": lambda model: setattr(model.layers[1].self_attn.rope, "base", 50.0),
    "a norm's epsilon": lambda model: setattr(model.model.norm, "eps", 0.5),
    "the layers in reverse": lambda model: model.layers.reverse(),
    "another child": lambda model: setattr(model.layers[0], "mlp", nn.Tanh()),
    "restore": restore,
}


@pytest.mark.parametrize("name", CHANGES)
def test_change_to_the_model_after_a_trace_takes_effect(device, name):
    stock, model, status = compiled()
    assert_right(stock, model)
    for one in (stock, model):
        CHANGES[name](one)
    assert_right(stock, model)
    assert (status.why, status.traces) == (None, 1 if name == "restore" else 2)


@pytest.mark.usefixtures("exact_memory")
def test_kept_graph_keeps_neither_pools_nor_weights_alive(device):
    _, model, status = compiled("hybrid")
    weights = sum(x.nbytes for one in model.modules() for x in one.values() if type(x) is mx.array)

    def active():
        gc.collect()
        mx.synchronize()
        return mx.get_active_memory()

    before = active()
    mx.eval(go_on(model, prompted(model, 300), 0, steps=6))
    mx.eval(model.update(tree_map(lambda x: x + 1, model.parameters())).parameters())
    assert (status.replayed_steps, active() - before < weights / 20) == (4, True)


def test_another_thread_and_another_stream_get_traces_of_their_own(device):
    (stock, model, status), where = compiled(), mx.default_device()
    assert_right(stock, model)
    with mx.stream(mx.new_stream(where)):
        assert_right(stock, model)

    def elsewhere():
        with mx.stream(where):
            assert_right(stock, model)

    with ThreadPoolExecutor(1) as other:
        other.submit(elsewhere).result()
    assert status.traces == 3


def counting(self, x, cache):
    self.steps = getattr(self, "steps", 0) + 1
    return self.steps / 10


def summing(self, x, cache):
    """It changes an array in place, but only at a length that the real steps never reach."""
    if by_keys(int)(self, x, cache) > 400:
        self.inner.model.norm.weight += x.sum()
    return 1


def by_keys(formula):
    """It sees the length as the number of the keys that the cache returns."""

    def factor(self, x, cache):
        shape = len(x), 1, x.shape[1], 32
        return formula(cache.update_and_fetch(mx.zeros(shape), mx.zeros(shape))[0].shape[2])

    return factor


# A factor for a layer's result, and why a step with it cannot be replayed.
FACTORS = {
    "the offset": (lambda self, x, cache: 1 + cache.offset / 100, None),
    "a branch on the offset": (
        lambda self, x, cache: 2 if cache.offset > 270 else 1,
        "reads the values",
    ),
    "an item": (lambda self, x, cache: x.max().item(), "reads the values"),
    "the size": (lambda self, x, cache: cache.size() / 100, "asks its cache for more"),
    "a threshold": (by_keys(lambda keys: 2 if keys > 270 else 1), "between 257 and 512"),
    "odd lengths": (by_keys(lambda keys: 1 + keys % 2), "depends on the length"),
    "a count": (counting, "changes its own attributes"),
    "a sum": (summing, "changes its own attributes"),
    "noise": (lambda self, x, cache: 1 + mx.random.uniform() / 10, "draws random numbers"),
}


@pytest.mark.parametrize("name", FACTORS)
def test_code_that_a_graph_cannot_hold_gives_what_it_gives_without_replay(device, name):
    factor, why = FACTORS[name]

    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = small()
            self.layers = [*self.inner.layers, nn.Identity()]

        def __call__(self, ids, cache):
            out = self.inner(ids, cache=cache[:2])
            if len(out) > 1:  # That keeps it out of the trial's batches.
                return out
            scale = factor(self, out, cache[2])
            if name not in ("a threshold", "odd lengths", "a sum"):
                by_keys(int)(self, out, cache[2])
            return out * scale

    logits = []
    for compile in (False, True):
        report = accelerate(model := Scaled(), paged=True, compile=compile, tune=False)
        mx.random.seed(0)
        logits.append(decoded(model, tokens(1, 280), 245))
    if name != "noise":  # A trace draws from the random state too.
        assert_close(*logits, 1e-5)
    assert (report.not_compiled is None) if why is None else (why in str(report))
    assert report.replay.replayed_steps == {"the offset": 31, "a threshold": 10, "a sum": 10}.get(
        name, 0
    )


def test_step_after_a_look_at_the_keys_is_not_replayed_and_the_report_says_so():
    stock, model, status = compiled()
    whole, cache = tokens(1, 16), make_prompt_cache(model)
    decoded(model, whole[:, :15], 8, cache=cache)
    before = status.replayed_steps
    assert cache[0].keys.shape[2] == 15
    assert_close(model(whole[:, 15:], cache=cache), stock(whole)[:, 15:])
    assert status.replayed_steps == before > 0
    assert "were read after" in status.why


def test_step_that_fails_after_a_trace_leaves_the_caches_as_they_were():
    stock, model, _ = compiled("hybrid", kv_memory=60_000)
    cache, steps = prompted(model, 5), 0
    with pytest.raises(MemoryError, match="kv_memory"):  # noqa: PT012
        for steps in range(1000):
            mx.eval(go_on(model, cache, steps, steps=1))
    assert trim_prompt_cache(cache, 2) == 2
    whole = mx.concatenate([tokens(1, 5), *(tokens(1, 1, i) for i in range(steps - 1))], axis=1)
    dense = [cache[0], cache[1].to_dense()]
    assert_close(go_on(stock, dense, steps - 2, steps=1), stock(whole)[:, -1:], 1e-3)


def test_caches_of_a_model_with_other_heads_are_refused_and_not_written():
    model, other = compiled()[1], small(num_key_value_heads=1)
    accelerate(other, paged=True)
    go_on(model, prompted(model, 5), 0)
    with pytest.raises(ValueError, match="other shapes than this model"):
        go_on(model, prompted(other, 5), 0, steps=1)


def test_option_is_checked():
    with pytest.raises(ValueError, match="compile needs paged=True"):
        accelerate(small(), compile=True)
    with pytest.raises(TypeError, match="compile must be a bool, but got int"):
        accelerate(small(), paged=True, compile=1)
    assert accelerate(small(), paged=True).replay is None
