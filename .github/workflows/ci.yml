# This workflow has never run.
name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  metal:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The runner is called by itself, so that a Mac without a Metal device fails the job.
      - run: make gpu-suite TARGET=metal ARGS="--shrink 4" RUN=
      - run: ../../.venv/bin/python run.py
        working-directory: build/gpu-suite-metal
