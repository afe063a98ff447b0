"""The suite also runs with the older releases of MLX and mlx-lm that engines pin."""

import mlx.core as mx
import mlx_lm
import pytest

from mlx_fused._mlx_versions import DEFAULT

OLD_MLX = mx.__version__ != DEFAULT
OLD_MLX_LM = mlx_lm.__version__.startswith("0.31.")


def skip_old_mlx(why):
    return pytest.mark.skipif(OLD_MLX, reason=f"MLX {mx.__version__} {why}")


def skip_old_mlx_lm(why):
    return pytest.mark.skipif(OLD_MLX_LM, reason=f"mlx-lm {mlx_lm.__version__} {why}")
