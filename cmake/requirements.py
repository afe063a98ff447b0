"""Works out the requirements that depend on which MLX is built against.

scikit-build-core calls the hooks. Run as a script, this prints the version that is asked for, or
with --all every version, or with --build what a build needs.
"""

import os
import runpy
import sys
from pathlib import Path

_TABLE = runpy.run_path(str(Path(__file__).parents[1] / "python/mlx_fused/_mlx_versions.py"))
NANOBIND_OF: dict[str, str] = _TABLE["NANOBIND_OF"]


def mlx_version() -> str:
    version: str = os.environ.get(_TABLE["VARIABLE"]) or _TABLE["DEFAULT"]
    if version not in NANOBIND_OF:
        sys.exit(
            f"mlx-fused: {_TABLE['VARIABLE']} must be one of {', '.join(NANOBIND_OF)}, "
            f"but got {version!r}."
        )
    return version


def get_requires_for_dynamic_metadata(settings: object = None) -> list[str]:
    version = mlx_version()
    # On Linux, MLX's headers and library come with a back end.
    return [
        f"nanobind=={NANOBIND_OF[version]}",
        f"mlx=={version}",
        f"mlx-cpu=={version}; sys_platform == 'linux'",
    ]


def dynamic_metadata(settings: object, project: object) -> dict[str, object]:
    version = mlx_version()
    return {
        "dependencies": [f"mlx=={version}"],
        "optional-dependencies": {
            "cpu": [f"mlx[cpu]=={version}"],
            "cuda13": [f"mlx[cuda13]=={version}"],
            "test": [f"nanobind=={NANOBIND_OF[version]}"],
        },
    }


def dynamic_wheel(settings: object) -> dict[str, bool]:
    """Tells installers not to trust an sdist's requirements, since each wheel has its own."""
    return {"dependencies": True, "optional-dependencies": True}


if __name__ == "__main__":
    if sys.argv[1:] == ["--all"]:
        print(*NANOBIND_OF, sep="\n")
    elif sys.argv[1:] == ["--build"]:
        print(*get_requires_for_dynamic_metadata(), sep="\n")
    else:
        print(mlx_version())
