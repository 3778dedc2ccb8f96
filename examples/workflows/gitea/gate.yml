# Gates every pull request on Gitea. Copy to .gitea/workflows/, with verify-soul-contract at tools/verify-soul-contract.
name: Gate

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest # a label that your runner has
    container: node:26-trixie # zizmor: ignore[unpinned-images] Debian 13, with the Node.js that actions need
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # --base must have been fetched
          submodules: true
          persist-credentials: false
      - name: Install the gate
        run: PYTHON_DOWNLOAD_DIR="$RUNNER_TEMP/python" tools/verify-soul-contract/scripts/setup install "$RUNNER_TEMP/gate"
      - name: Run the gate
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: |
          "$RUNNER_TEMP/gate/bin/verify-soul-contract" check --deep ${BASE:+--base "$BASE"} \
            --report html=reports/gate.html --report json=reports/gate.json
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v3 # v4 and later refuse to run on Gitea
        with:
          name: gate-reports
          path: reports
