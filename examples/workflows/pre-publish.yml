# Publishes a tag only with proof that the gate passed those bytes.
# Copy to .github/workflows/, with verify-soul-contract at tools/verify-soul-contract.
#
# Signing is keyless, on the public Sigstore instance, whose logs are public: see docs/signing.md.
name: Pre-publish

on:
  push:
    tags: ["v*"]

permissions: {}

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
      id-token: write # to sign as this workflow
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # for the earlier tags
          submodules: true
          persist-credentials: false
      - id: gate
        uses: ./tools/verify-soul-contract
        with:
          command: release
      - uses: actions/upload-artifact@v7
        with:
          name: release
          path: ${{ steps.gate.outputs.out }}
          if-no-files-found: error
      - if: ${{ !cancelled() && steps.gate.outputs.reports }}
        uses: actions/upload-artifact@v7
        with:
          name: gate-reports
          path: ${{ steps.gate.outputs.reports }}

  # The job that may publish never builds or boots the soul, and cannot sign.
  publish:
    needs: release
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write # to create the GitHub release
    steps:
      - uses: actions/checkout@v7
        with:
          submodules: true
          persist-credentials: false
      - uses: ./tools/verify-soul-contract
        with:
          command: install
      - uses: actions/download-artifact@v8
        with:
          name: release
          path: ${{ runner.temp }}/release
      # Your own upload command goes after `--`. It must upload {artifact}, the verified copy.
      - name: Publish the verified bytes
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          verify-soul-contract publish "$RUNNER_TEMP/release/soul" \
            --identity "$GITHUB_SERVER_URL/$GITHUB_WORKFLOW_REF" \
            --issuer https://token.actions.githubusercontent.com \
            --commit HEAD --contract soul-contract.toml \
            -- gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes \
            '{artifact}' '{artifact}.sigstore.json' '{artifact}.cdx.json'
