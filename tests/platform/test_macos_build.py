"""CMake's Apple branch, run on Linux with stand-ins for Apple's tools and the real macOS libmlx."""

import json
import os
import platform
import shlex
import shutil
import struct
import sys
import sysconfig

import mlx.core as mx
import pytest
from scikit_build_core.builder.wheel_tag import WheelTag
from scikit_build_core.settings.skbuild_read_settings import SettingsReader

from toolchain import LLVM, ROOT, require, run, unpacked_wheels

pytestmark = [pytest.mark.xdist_group("macos"), pytest.mark.long]

LOAD_DYLIB, RPATH, BUILD_VERSION, ARM64 = 0xC, 0x8000001C, 0x32, 0x0100000C


class Mac:
    def __init__(self, folder):
        require("ld64.lld-19", how=LLVM)
        require("cmake", "ninja", how="pip install cmake ninja")
        self.folder, self.log = folder, folder / "xcrun.log"
        self.zig = unpacked_wheels("zig-0.17.1", "ziglang==0.17.1") / "ziglang"
        wheel, tag = f"mlx-metal=={mx.__version__}", "macosx_14_0_arm64"
        self.mlx = unpacked_wheels(wheel.replace("==", "-"), wheel, platform_tag=tag) / "mlx"
        (folder / "bin").mkdir()
        self.tool("sw_vers", "sh", "-c", "echo 15.0")
        self.compiler = self.tool(
            "c++", sys.executable, ROOT / "tests/platform/cross/macos_compiler.py", self.zig
        )
        self.env = os.environ | {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}

    def tool(self, name, *command):
        path = self.folder / "bin" / name
        path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
        path.chmod(0o755)
        return path

    def install(self, xcrun, metallib="AUTO"):
        """Builds, in one folder so that later builds are quick, and returns the package's files."""
        self.log.write_text("")
        (self.folder / "build/shaders/probe.air").unlink(missing_ok=True)
        self.tool("xcrun", sys.executable, ROOT / "tests/platform/cross/xcrun.py", self.log, xcrun)
        settings = {
            "CMAKE_SYSTEM_NAME": "Darwin",
            "CMAKE_SYSTEM_VERSION": "23.0.0",
            "CMAKE_SYSTEM_PROCESSOR": "arm64",
            "CMAKE_CXX_COMPILER": self.compiler,
            "CMAKE_AR": self.tool("ar", self.zig / "zig", "ar"),
            "CMAKE_RANLIB": self.tool("ranlib", self.zig / "zig", "ranlib"),
            "CMAKE_INSTALL_NAME_TOOL": self.tool("install_name_tool", "false"),
            "CMAKE_TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_CXX_FLAGS_RELEASE": "-O1",
            "CMAKE_COMPILE_WARNING_AS_ERROR": "ON",
            "Python_EXECUTABLE": sys.executable,
            "Python_INCLUDE_DIR": sysconfig.get_path("include"),
            "MLX_ROOT": self.mlx,
            "MLX_FUSED_METALLIB": metallib,
        }
        build, prefix = self.folder / "build", self.folder / "site"
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        run("cmake", "-S", ROOT, "-B", build, "-G", "Ninja", *defines, env=self.env)
        run("cmake", "--build", build, env=self.env)
        shutil.rmtree(prefix, ignore_errors=True)
        run("cmake", "--install", build, "--prefix", prefix, env=self.env)
        return {
            path.name.replace(".cpython", "|").partition("|")[0]: path
            for path in prefix.rglob("*.*")
        }

    def xcrun_calls(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]


@pytest.fixture(scope="module")
def mac(tmp_path_factory):
    return Mac(tmp_path_factory.mktemp("a mac"))


def load_commands(binary):
    """A Mach-O file's processor, and the bodies of its load commands by kind."""
    _, processor, _, _, count = struct.unpack_from("<5I", binary)
    commands, at = {}, 32
    for _ in range(count):
        kind, size = struct.unpack_from("<2I", binary, at)
        commands.setdefault(kind, []).append(binary[at : at + size])
        at += size
    return processor, commands


def names_in(commands):
    return [c[struct.unpack_from("<I", c, 8)[0] :].rstrip(b"\0").decode() for c in commands]


def test_whole_extension_links_against_the_real_libmlx(mac):
    binary = mac.install("works")["_ext"].read_bytes()
    processor, commands = load_commands(binary)
    assert processor == ARM64
    assert struct.unpack_from("<2I", commands[BUILD_VERSION][0], 8) == (1, 14 << 16)  # macOS 14.0
    assert names_in(commands[RPATH]) == ["@loader_path/../mlx/lib"]
    assert set(names_in(commands[LOAD_DYLIB])) == {
        "@rpath/libmlx.dylib",
        "/usr/lib/libSystem.B.dylib",
    }
    assert b"_PyInit__ext" in binary
    assert b"dispatch_threadgroups" in binary


def test_link_fails_on_a_symbol_that_mlx_declares_but_does_not_export(mac):
    source, compiled = mac.folder / "hidden.cpp", mac.folder / "hidden.o"
    source.write_text(
        '#include "mlx/backend/metal/utils.h"\n'
        "auto size() { return mlx::core::get_block_dims(1, 1, 1); }\n"
    )
    includes = [f"-isystem{mac.mlx / path}" for path in ("include", "include/metal_cpp")]
    run(mac.compiler, "-std=c++20", *includes, "-c", source, "-o", compiled)
    with pytest.raises(RuntimeError, match="undefined symbol: mlx::core::get_block_dims"):
        run(
            mac.compiler,
            "-bundle",
            compiled,
            mac.mlx / "lib/libmlx.dylib",
            "-o",
            mac.folder / "out",
        )


def test_with_a_metal_compiler_the_package_holds_the_metallib(mac):
    shutil.rmtree(mac.folder / "build/shaders", ignore_errors=True)
    files = mac.install("works")
    assert files.keys() == {"_ext", "_build.py", "mlx_fused.metallib"}
    assert "HAS_METALLIB = True" in files["_build.py"].read_text()
    # Both routes compile the same text, but for the kernel that marks a library's version.
    *lines, marker = files["mlx_fused.metallib"].read_bytes().splitlines()
    embedded = files["_ext"].read_bytes()
    assert len(lines) > 1000
    assert all(line in embedded for line in set(lines))
    assert marker.split()[2].removesuffix(b"()") in embedded
    probe, compiling, linking = mac.xcrun_calls()
    for call in (probe, compiling, linking):
        assert call[:4] == ["-sdk", "macosx", "metal", "-mmacosx-version-min=14.0"]
    assert {"-std=metal3.1", "-fno-fast-math", "-c"} <= set(compiling)


def test_with_only_the_command_line_tools_the_source_is_embedded(mac):
    files = mac.install("no-metal")
    assert files.keys() == {"_ext", "_build.py"}
    assert "HAS_METALLIB = False" in files["_build.py"].read_text()
    assert b"[[function_constant(0)]]" in files["_ext"].read_bytes()


def test_insisting_on_a_metallib_without_a_compiler_names_the_command(mac):
    with pytest.raises(RuntimeError, match=r"xcodebuild\s+-downloadComponent\s+MetalToolchain"):
        mac.install("no-metal", metallib="ON")


def test_wheel_is_tagged_for_macos_14_even_on_a_newer_mac(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(platform, "mac_ver", lambda: ("26.1", ("", "", ""), "arm64"))
    defines = SettingsReader.from_file(
        ROOT / "pyproject.toml", {}, state="wheel"
    ).settings.cmake.define
    assert str(WheelTag.compute_best([], cmake_defines=defines)).endswith("-macosx_14_0_arm64")


def test_real_metallib_passes_the_check_of_its_header(mac, emulator):
    # Only the mock then turns it down, since it is not the emulated source.
    with pytest.raises(RuntimeError, match=r"Metal rejected the file|not built for this version"):
        emulator.load().register_library(str(mac.mlx / "lib/mlx.metallib"))
