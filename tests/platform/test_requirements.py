"""What a build and its wheel require for each value of MLX_FUSED_MLX, as installers learn it."""

import json
import re
import tarfile
from email import message_from_bytes

import pytest

from mlx_fused._mlx_versions import DEFAULT, NANOBIND_OF
from toolchain import ROOT, python


def hook(call, version, source=ROOT):
    code = f"""
import json, os, sys
from scikit_build_core import build
os.chdir(sys.argv[1])
print(json.dumps(build.{call}))
"""
    return json.loads(python(code, source, env={"MLX_FUSED_MLX": version}).splitlines()[-1])


def requirements(folder, version, source=ROOT):
    name = hook(f"prepare_metadata_for_build_wheel({str(folder)!r})", version, source)
    return message_from_bytes((folder / name / "METADATA").read_bytes()).get_all("Requires-Dist")


def pins_of_mlx(lines):
    return [
        found[1] for line in lines if (found := re.match(r"mlx(?:\[\w+]|-cpu)?==([\d.]+)", line))
    ]


@pytest.mark.parametrize("asked", ["", "0.32.0", "0.32.2"])
def test_build_and_wheel_require_exactly_that_mlx(tmp_path, asked):
    version = asked or DEFAULT
    needs = hook("get_requires_for_build_wheel()", asked)
    assert pins_of_mlx(needs) == [version] * 2
    assert f"nanobind=={NANOBIND_OF[version]}" in needs
    installed = requirements(tmp_path, asked)
    assert pins_of_mlx(installed) == [version] * 3
    # vllm-metal has a nanobind of its own at run time.
    assert sorted(one for one in installed if "extra" not in one) == [
        f"mlx=={version}",
        "numpy>=1.24",
    ]


def test_sdist_leaves_the_choice_to_whoever_builds_it(tmp_path):
    with tarfile.open(tmp_path / hook(f"build_sdist({str(tmp_path)!r})", "")) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    (source,) = (tmp_path / "unpacked").iterdir()
    assert "Requires-Dist" in message_from_bytes((source / "PKG-INFO").read_bytes()).get_all(
        "Dynamic"
    )
    assert set(pins_of_mlx(requirements(tmp_path, "0.32.1", source))) == {"0.32.1"}


@pytest.mark.parametrize("asked", ["0.31.2", "0.32", "v0.32.0"])
def test_version_outside_the_table_is_refused_with_those_in_it(asked):
    listed = ", ".join(NANOBIND_OF)
    with pytest.raises(RuntimeError, match=f"must be one of {listed}, but got '{asked}'"):
        hook("get_requires_for_build_wheel()", asked)


def test_build_without_isolation_refuses_an_installed_mlx_that_was_not_asked_for(tmp_path):
    installed = python("import mlx.core as mx; print(mx.__version__)").strip()
    other = next(version for version in NANOBIND_OF if version != installed)
    with pytest.raises(RuntimeError, match=rf"Set\s+MLX_FUSED_MLX={installed}\s+to\s+build"):
        hook(f"build_wheel({str(tmp_path)!r})", other)
