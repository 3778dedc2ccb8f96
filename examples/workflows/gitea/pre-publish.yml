# Publishes a tag to Gitea's package registry, only with proof that the gate passed those bytes.
# Copy to .gitea/workflows/, with verify-soul-contract at tools/verify-soul-contract.
#
# Commit the public key as release.pub. Add two secrets: RELEASE_KEY, the private key in PEM, and PACKAGE_TOKEN, an
# access token that may write packages.
name: Pre-publish

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  release:
    runs-on: ubuntu-latest # a label that your runner has
    container: node:26-trixie # zizmor: ignore[unpinned-images] Debian 13, with the Node.js that actions need
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # for the earlier tags
          submodules: true
          persist-credentials: false
      - name: Install the gate
        run: PYTHON_DOWNLOAD_DIR="$RUNNER_TEMP/python" tools/verify-soul-contract/scripts/setup install "$RUNNER_TEMP/gate"
      - name: Write the key
        env:
          KEY: ${{ secrets.RELEASE_KEY }}
        run: umask 077 && mkdir "$RUNNER_TEMP/keys" && printf '%s\n' "$KEY" >"$RUNNER_TEMP/keys/release.pem"
      - name: Gate and sign
        run: |
          "$RUNNER_TEMP/gate/bin/verify-soul-contract" release --out out --key "$RUNNER_TEMP/keys/release.pem"
      - if: ${{ !cancelled() }} # after a block, the folder holds the report and no soul
        uses: actions/upload-artifact@v3 # v4 and later refuse to run on Gitea
        with:
          name: release
          path: out

  # The job that may publish never builds or boots the soul, and is not given the key.
  publish:
    needs: release
    runs-on: ubuntu-latest
    container: node:26-trixie # zizmor: ignore[unpinned-images] as above
    steps:
      - uses: actions/checkout@v7
        with:
          submodules: true
          persist-credentials: false
      - name: Install the gate
        run: PYTHON_DOWNLOAD_DIR="$RUNNER_TEMP/python" tools/verify-soul-contract/scripts/setup install "$RUNNER_TEMP/gate"
      - uses: actions/download-artifact@v3
        with:
          name: release
          path: out
      # Your own upload command goes after `--`. It must upload {artifact}, the verified copy.
      - name: Publish the verified bytes
        env:
          TOKEN: ${{ secrets.PACKAGE_TOKEN }}
        run: |
          place=$GITHUB_SERVER_URL/api/packages/$GITHUB_REPOSITORY_OWNER/generic/soul/$GITHUB_REF_NAME/
          "$RUNNER_TEMP/gate/bin/verify-soul-contract" publish out/soul \
            --key release.pub --commit HEAD --contract soul-contract.toml \
            -- curl --fail --fail-early --silent --show-error --header "Authorization: token $TOKEN" \
            --upload-file '{artifact}.sigstore.json' "$place" --upload-file '{artifact}.cdx.json' "$place" \
            --upload-file '{artifact}' "$place"
