name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    name: Linux, with the Metal emulator and the cross builds
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # The emulator is also calibrated on two shaders whose source MLX's wheels lack.
      - name: Fetch the source of the MLX that is pinned
        run: |
          version=$(python cmake/requirements.py)
          git clone --depth 1 --branch "v$version" https://github.com/ml-explore/mlx "$RUNNER_TEMP/mlx"
          echo "MLX_SOURCE=$RUNNER_TEMP/mlx" >> "$GITHUB_ENV"
      - run: .ci/run

  # These runners have a paravirtual GPU: good for results, not for timing.
  macos:
    name: ${{ matrix.os }}, metallib ${{ matrix.metallib }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26]
        metallib: ["ON", "OFF"]
    env:
      CMAKE_ARGS: -DMLX_FUSED_METALLIB=${{ matrix.metallib }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install the Metal compiler
        if: matrix.metallib == 'ON'
        run: xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
      - name: Self-test, with Metal's validation
        env:
          MTL_DEBUG_LAYER: "1"
        run: ./dev run mlx-fused selftest
      - run: ./dev test -q --long
