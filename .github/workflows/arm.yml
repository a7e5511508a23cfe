# Builds and tests on the two kinds of ARM machine that .ci/run can only emulate.
name: ARM

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: arm-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.runner }}, torch ${{ matrix.torch }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          # torch compiles shaders as Metal 3.1, 3.2 and 4.0 on these three.
          - { runner: macos-14, torch: 2.10.0 }
          - { runner: macos-15, torch: 2.13.0 }
          - { runner: macos-26, torch: 2.13.0 }
          - { runner: ubuntu-24.04-arm, torch: 2.13.0 }
    env:
      TORCHQKERN_CUDA: "0"
      OMP_WAIT_POLICY: passive
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Install torch
        run: |
          python -m pip install "torch==${{ matrix.torch }}" --index-url https://download.pytorch.org/whl/cpu
          python -m pip install "setuptools>=77" wheel ninja numpy

      - name: Build
        run: python -m pip install --no-build-isolation -e ".[dev]"

      - name: Check the CPU kernels
        run: |
          python -m torchqkern info
          python -m torchqkern check

      # It fails on a runner whose virtual GPU has no Metal, rather than pass with nothing run.
      - name: Check the Metal kernels
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        run: python -m torchqkern check --device mps

      # The emulators and the sanitizer builds are for .ci/run, on x86 Linux.
      - name: Test
        if: ${{ !cancelled() }}
        run: >-
          python -m pytest -n 2 --dist loadfile -m "not download and not emulated"
          --ignore test/gpu --ignore test/native --ignore test/test_quantize_sanitized.py

      - name: Check that a wheel holds the shaders
        if: ${{ !cancelled() }}
        run: |
          python -m pip wheel --no-build-isolation --no-deps --wheel-dir dist .
          python -m zipfile --list dist/*.whl | grep _backends/mps/shaders/linear/matmul.metal
