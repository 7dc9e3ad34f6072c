# A tag such as v0.1.0 publishes to PyPI. A run by hand does everything but publish.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pip install build twine
      - run: python -m build --sdist
      - name: The tag is the version
        if: github.ref_type == 'tag'
        run: test -f "dist/stoker-${GITHUB_REF_NAME#v}.tar.gz"
      - name: Build each wheel from the sdist, with zig
        run: |
          for platform in manylinux_2_17_x86_64 manylinux_2_17_aarch64 macosx_12_0_arm64; do
            STOKER_WHEEL_PLATFORM=$platform pip wheel --no-deps --no-cache-dir -w dist dist/*.tar.gz
          done
      - run: twine check --strict dist/*
      - uses: actions/upload-artifact@v5
        with:
          name: dist
          path: dist/
          if-no-files-found: error

  serve:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
        python: ["3.10", "3.x"]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v6
        with:
          name: dist
          path: dist/
      - name: Install the wheel that pip finds fit for this platform
        run: |
          pip download --no-index --find-links dist --only-binary :all: --no-deps -d fit stoker
          pip install fit/*.whl
      - run: python -m tests.smoke

  publish:
    if: github.event_name == 'push'
    needs: serve
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write # trusted publishing: there is no stored token
    steps:
      - uses: actions/download-artifact@v6
        with:
          name: dist
          path: dist/
      - uses: pypa/gh-action-pypi-publish@release/v1
