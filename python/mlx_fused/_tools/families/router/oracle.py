"""What the router should give, in NumPy and float64."""

from typing import Any

import numpy as np

from ...verify.oracle import Floats, Ints, sigmoid


def scores_and_keys(logits: Floats, options: dict[str, Any]) -> tuple[Floats, Floats]:
    """Every expert's score, and what it is ranked by."""
    logits = logits + options.get("logit_bias", 0)
    if (score := options.get("score", "softmax")) == "softmax":
        powers = np.exp(logits - logits.max(-1, keepdims=True))
        scores = powers / powers.sum(-1, keepdims=True)
    else:
        scores = sigmoid(logits) if score == "sigmoid" else np.sqrt(np.logaddexp(0, logits))
    groups = options.get("groups", 1)
    if groups == 1:
        by_logit = score == "softmax" and "bias" not in options
        return scores, logits if by_logit else scores + options.get("bias", 0)
    keys = (scores + options.get("bias", 0)).reshape(*logits.shape[:-1], groups, -1)
    ranks = np.sort(keys)[..., -options.get("group_top", 2) :].sum(-1)
    places = ranks.argsort(kind="stable").argsort()
    is_dropped = places[..., None] < groups - options.get("top_groups", groups)
    keys = np.where(is_dropped, options.get("dropped_score", -np.inf), keys)
    return scores, keys.reshape(logits.shape)


def best(keys: Floats, top_k: int) -> Ints:
    """NaN is the highest, and of equal keys the first wins."""
    return np.lexsort((-np.where(np.isnan(keys), 0, keys), ~np.isnan(keys)))[..., :top_k]


def weights(scores: Floats, indices: Ints, options: dict[str, Any]) -> Floats:
    chosen: Floats = np.take_along_axis(scores, indices, -1)
    if options.get("normalize"):
        chosen = chosen / (chosen.sum(-1, keepdims=True) + options.get("eps", 0))
    if "expert_scale" in options:
        chosen = chosen * options["expert_scale"][indices]
    return chosen * float(options.get("scale", 1))
