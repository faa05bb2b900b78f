name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        part: [installed_torch, other_torch, released]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the tests read the notebooks of earlier releases from git
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.12
            3.11
      - name: Make room for four installs of torch
        if: matrix.part == 'other_torch'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: .ci/run ${{ matrix.part }}
