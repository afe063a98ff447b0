"""A shader's compiler may assume that there are no infinities, so silu must not need one."""

from toolchain import ROOT, run

PROGRAM = """
#include <cstdio>
#include "kernels/common/activations.h"
using namespace mlx_fused;

int infinities = 0;
float checked(float x) { return infinities += isinf(x) != 0, x; }

struct Checked : Scalar {
  static F as_float(U x) { return checked(Scalar::as_float(x)); }
  static F fma(F a, F b, F c) { return checked(Scalar::fma(a, b, c)); }
};

int main() {
  float largest = 0;
  for (float gate = -80; gate > -3e38f; gate *= 1.0001f) {
    largest = fmaxf(largest, fabsf(checked(silu<Checked>(gate))));
  }
  std::printf("%d %g", infinities, largest);
}
"""


def test_silu_of_a_very_negative_gate_is_tiny_without_an_infinity(tmp_path):
    options = ["-std=c++20", f"-I{ROOT}", "-o", tmp_path / "silu"]
    run("c++", *options, "-x", "c++", "-", input=PROGRAM)
    infinities, largest = run(tmp_path / "silu").split()
    assert int(infinities) == 0
    assert 0 < float(largest) < 1.5e-33  # silu(-80)
