name: versions

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  table:
    runs-on: ubuntu-24.04
    outputs:
      versions: ${{ steps.read.outputs.versions }}
    steps:
      - uses: actions/checkout@v5
      - id: read
        run: echo "versions=$(python3 cmake/requirements.py --all | jq -Rnc '[inputs]')" >> "$GITHUB_OUTPUT"

  selftest:
    name: MLX ${{ matrix.mlx }} on ${{ matrix.os }}
    needs: table
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15]
        mlx: ${{ fromJSON(needs.table.outputs.versions) }}
    env:
      MLX_FUSED_MLX: ${{ matrix.mlx }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install ".[cpu]"
      - run: mlx-fused selftest

  oldest:
    name: The suite, with the oldest MLX and mlx-lm
    needs: table
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    env:
      MLX_FUSED_MLX: ${{ fromJSON(needs.table.outputs.versions)[0] }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install the oldest mlx-lm first, so that it stays
        run: python -m venv .venv && .venv/bin/pip install mlx-lm==0.31.3
      - run: .ci/run
