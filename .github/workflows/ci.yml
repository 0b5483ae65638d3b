name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # The last version becomes python3. The script finds the newer one, which gets a newer jax.
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.13
            3.11
      - run: .ci/run
