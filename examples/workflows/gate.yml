# Gates every pull request. Copy to .github/workflows/, with verify-soul-contract at tools/verify-soul-contract.
name: Gate

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    # For `upload-sarif: true`:
    # permissions:
    #   contents: read
    #   security-events: write
    #   actions: read # required in a private repository
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # `base` must have been fetched
          submodules: true
          persist-credentials: false
      - id: gate
        uses: ./tools/verify-soul-contract
        with:
          deep: true
          base: ${{ github.event.pull_request.base.sha }}
      - if: ${{ !cancelled() && steps.gate.outputs.reports }}
        uses: actions/upload-artifact@v7
        with:
          name: gate-reports
          path: ${{ steps.gate.outputs.reports }}
