# For a tag such as v0.4.0: builds the wheels, tries them without a compiler, and attaches them to a
# draft release on GitHub. It does not publish to PyPI, where the name belongs to another project.
# actionlint accepts this file, but it has never been run.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    container: quay.io/pypa/manylinux_2_28_x86_64
    strategy:
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the package's version
        if: github.ref_type == 'tag'
        run: grep --fixed-strings "__version__ = \"${GITHUB_REF_NAME#v}\"" multiworld/__init__.py
      # A build on first use links the wheel's static core, and needs a GCC at least as new as this.
      - run: dnf install --assumeyes gcc-toolset-12-gcc-c++
      - run: make wheel PYTHON=python${{ matrix.python }}
        env:
          CXX: /opt/rh/gcc-toolset-12/root/usr/bin/g++
      - uses: actions/upload-artifact@v4
        with:
          name: python-${{ matrix.python }}
          path: dist

  try:
    needs: build
    runs-on: ubuntu-24.04
    container: python:${{ matrix.python }}-slim # It has no compiler.
    strategy:
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13"]
        torch: ["2.11.0", "2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1"]
        index: ["https://download.pytorch.org/whl/cpu"]
        include:
          - { python: "3.12", torch: "2.14.1", index: "https://pypi.org/simple" }
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: python-${{ matrix.python }}
      - run: pip install --upgrade pip # Python 3.10's pip rejects some names on PyTorch's index.
      - run: pip install --no-cache-dir --index-url ${{ matrix.index }} torch==${{ matrix.torch }}
      - run: pip install numpy ./*.whl
      - run: multiworld doctor
      - name: Run the demo
        run: |
          tar --extract --file ./*.tar.gz --strip-components 1 --wildcards '*/examples'
          python examples/demo.py

  release:
    if: github.ref_type == 'tag'
    needs: try
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag python-*/*.whl python-3.12/*.tar.gz
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
