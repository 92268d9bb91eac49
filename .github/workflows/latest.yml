# The package patches private functions of torch and the frameworks, so any release may break it.
name: Latest releases

on:
  schedule:
    - cron: "17 4 * * 1" # Mondays
  workflow_dispatch:

permissions:
  contents: read

jobs:
  latest:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make test-latest
        env:
          REQUIRE_SIM_GPU: "1" # fail instead of skipping, if it cannot be built
