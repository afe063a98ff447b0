"""What the gated delta step should give, in NumPy and float64."""

from typing import Any

import numpy as np

from ...verify.oracle import Floats, rms_norm, sigmoid


def step(x: dict[str, Floats], options: dict[str, Any], mask: Any) -> tuple[Floats, Floats, Floats]:
    """The result as [B, T, Hv, Dv], the next window and the next state."""
    windows, states = x["conv_state"].copy(), x["state"].copy()
    _, heads, size, key_size = states.shape
    key_heads, bound = options["key_heads"], options.get("lower_bound")
    z = x["z"].reshape(*mask.shape, heads, size)
    out = np.zeros(z.shape)
    for n, t in np.argwhere(mask):
        seen = np.concatenate([windows[n], x["qkv"][n, t][None]])
        windows[n] = seen[1:]
        mixed = (seen * x["conv_weight"].reshape(-1, len(seen)).T).sum(0)
        keys, v = np.split(mixed * sigmoid(mixed), [2 * key_heads * key_size])
        keys = keys.reshape(2, key_heads, key_size)
        keys /= np.sqrt((keys**2).sum(-1, keepdims=True) + options.get("qk_eps", 1e-6))
        q, k = keys.repeat(heads // key_heads, 1)[:, :, None]

        rate, dt = np.exp(x["A_log"])[:, None], (x["a"][n, t] + x["dt_bias"]).reshape(heads, -1)
        decay = np.exp(-rate * np.logaddexp(0, dt) if bound is None else bound * sigmoid(rate * dt))
        beta = options.get("beta_scale", 1) * sigmoid(x["b"][n, t])[:, None]
        states[n] *= decay[:, None]
        states[n] += (beta * (v.reshape(heads, size) - (states[n] * k).sum(-1)))[..., None] * k

        y = (states[n] * q).sum(-1) / np.sqrt(key_size)
        gate = sigmoid(z[n, t]) * (1 if options.get("gate") == "sigmoid" else z[n, t])
        out[n, t] = rms_norm(y, x["norm_weight"], options.get("norm_eps", 1e-6)) * gate
    return out, windows, states
