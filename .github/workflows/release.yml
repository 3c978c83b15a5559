# Builds both wheels and the source package, and attaches them to the release of a tag.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    container: debian:bookworm
    strategy:
      matrix:
        machine: [x86_64, aarch64]
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends bzip2 ca-certificates git make
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: make test-arm
        if: matrix.machine == 'aarch64'
      - run: make wheel MACHINE=${{ matrix.machine }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.machine }}
          path: dist/waypost-*

  try:
    needs: wheel
    strategy:
      matrix:
        include:
          - { machine: x86_64, runner: ubuntu-24.04 }
          - { machine: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: ${{ matrix.machine }}
      - run: |
          python3 -m venv env
          env/bin/pip install ./*.whl
          env/bin/python -c 'import numpy, waypost; waypost.save("saved", {"a": numpy.ones(9)})'
          env/bin/waypost verify saved

  release:
    if: github.ref_type == 'tag'
    needs: try
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft ./*/*.whl x86_64/*.tar.gz
        env:
          GH_TOKEN: ${{ github.token }}
