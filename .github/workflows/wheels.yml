name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  # No tool repairs these wheels, since one would bundle libmlx. Linux builds on the oldest glibc
  # that MLX's own wheels take.
  wheel:
    needs: sdist
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-22.04, ubuntu-22.04-arm]
        python: ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          name: sdist
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Require the Metal compiler
        if: runner.os == 'macOS'
        run: |
          xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
          echo "CMAKE_ARGS=-DMLX_FUSED_METALLIB=ON" >> "$GITHUB_ENV"
      - name: Require nvcc
        if: runner.os == 'Linux'
        run: |
          .ci/install-nvcc >> "$GITHUB_PATH"
          echo "CMAKE_ARGS=-DMLX_FUSED_CUDA=ON" >> "$GITHUB_ENV"
      - run: pip wheel --no-deps --wheel-dir dist ./*.tar.gz
      - name: Tag as manylinux
        if: runner.os == 'Linux'
        run: pipx run wheel tags --remove --platform-tag "manylinux_2_35_$(uname -m)" dist/*.whl
      - name: Install and check
        run: |
          pip install "$(echo dist/*.whl)[cpu]"
          mlx-fused selftest
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}-${{ matrix.python }}
          path: dist/*.whl
