"""Type aliases of the public signatures."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import mlx.core as mx

Stream: TypeAlias = mx.Stream | mx.ThreadLocalStream | mx.Device | mx.DeviceType | None

# A pool is an array, or the (packed, scales, biases) of mx.quantize.
Pool: TypeAlias = mx.array | Sequence[mx.array]

# A matrix, what mx.quantize makes of one, or a linear layer, which is a dict of its parameters.
Projection: TypeAlias = mx.array | Sequence[mx.array] | dict[str, Any]
