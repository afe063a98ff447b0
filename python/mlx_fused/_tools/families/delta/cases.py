"""The cases of the gated delta step."""

from dataclasses import replace

from ...verify.arrays import LAYOUTS
from ...verify.case import Named
from .calls import StepCall

_SMALL = StepCall(tokens=3, heads=(2, 4), sizes=(32, 24))


def _shapes() -> Named:
    yield "plain", StepCall()
    for tokens in (2, 16):
        yield f"{tokens} tokens", StepCall(1, tokens)
    yield "no sequence", replace(_SMALL, sequences=0)
    for tokens in (1, 2, 5):
        yield f"the first {tokens} tokens", replace(_SMALL, tokens=tokens, has_states=False)
    for taps in (1, 2, 8):
        yield f"{taps} taps", replace(_SMALL, taps=taps)
    for heads in ((3, 3), (2, 6)):
        yield f"heads {heads}", replace(_SMALL, heads=heads)
    for sizes in ((2, 1), (96, 192), (50, 33), (256, 512)):
        yield f"sizes {sizes}", StepCall(1, 3, (1, 1), sizes, has_feature_gates=50 in sizes)
    yield "three arrays", replace(_SMALL, has_three_arrays=True)
    yield "three arrays and no states", replace(_SMALL, has_three_arrays=True, has_states=False)
    for view in LAYOUTS:
        yield f"inputs {view}", replace(_SMALL, has_feature_gates=True, view=view)


def _values() -> Named:
    kimi = {"gate": "sigmoid", "lower_bound": -5.0}
    yield "a gate for each feature", StepCall(1, 2, options=kimi, has_feature_gates=True)
    yield "beta up to 2", replace(_SMALL, options={"beta_scale": 2.0}, fixed={"b": 20})
    yield "large epsilons", replace(_SMALL, options={"qk_eps": 3.0, "norm_eps": 0.5})
    yield "keys of zeros", replace(_SMALL, fixed={"qkv": 0, "conv_state": 0})
    yield "a decay that underflows", replace(_SMALL, fixed={"A_log": 12, "a": 5})
    for a in (100, -100):
        yield f"a softplus of {a}", replace(_SMALL, fixed={"a": a})
    yield "a masked sequence", replace(_SMALL, mask=(1, 1, 1, 0, 0, 0))
    yield "masked tokens", StepCall(2, 11, (1, 1), mask=(0, 1, 0, 0, 1, 1, 1))
    yield "masked first tokens", replace(_SMALL, mask=(0, 0, 1, 0), has_states=False)


CASES = {"gated_delta_step": (_shapes, _values)}
