name: verify-soul-contract
description: Boot a soul in a sandbox, and fail the job unless the verdict is PASS

inputs:
  command:
    description: "`check`, `release`, or `install` to only put the command on PATH"
    default: check
  contract:
    description: The contract
    default: soul-contract.toml
  out:
    description: The folder for the verified executable. By default it is outside the workspace
    default: ""
  snapshot:
    description: A store, or a folder of stores, to boot on copies of
    default: ""
  base:
    description: A fetched revision. The report leads with what was loosened since then
    default: ""
  previous:
    description: A fetched revision to upgrade from and roll back to. For `release`, by default the newest earlier tag
    default: ""
  no-previous:
    description: For `release`, try no upgrade and no rollback
    default: "false"
  strict:
    description: Hazards block too
    default: "false"
  deep:
    description: Run the deep checks, as `release` always does
    default: "false"
  sandbox:
    description: "`bubblewrap` or `landlock`. By default, the first that works"
    default: ""
  key:
    description: For `release`, the path of a PEM private key. Without one, signing is keyless
    default: ""
  trust-config:
    description: For a keyless `release`, the trust config of a private Sigstore instance
    default: ""
  extras:
    description: Extras to install, such as `zig`
    default: ""
  cache:
    description: Keep compiled objects from one `check` to the next. `release` never restores them
    default: "true"
  upload-sarif:
    description: >-
      Send the findings to GitHub code scanning. Needs `security-events: write`, and in a private repository
      `actions: read` and `contents: read`
    default: "false"

outputs:
  verdict:
    description: "`pass`, `block`, `inconclusive`, or `error` for bad input"
    value: ${{ steps.gate.outputs.verdict }}
  reports:
    description: The folder of gate.json, gate.html, gate.md, gate.sarif and gate.xml
    value: ${{ steps.gate.outputs.reports }}
  out:
    description: The folder of the verified executable. Empty unless the verdict is a pass
    value: ${{ steps.gate.outputs.out }}

runs:
  using: composite
  steps:
    - name: Install the gate
      id: install
      shell: bash
      env:
        GATE_EXTRAS: ${{ inputs.extras }}
      run: bash "$GITHUB_ACTION_PATH/.github/action/install"

    - name: Restore the build cache
      if: inputs.command == 'check' && inputs.cache == 'true'
      uses: actions/cache/restore@v6
      with:
        path: ${{ steps.install.outputs.cache }}
        key: soul-build-${{ runner.arch }}-${{ github.job }}-${{ github.sha }}
        restore-keys: soul-build-${{ runner.arch }}-${{ github.job }}-

    # This step fails the job by itself, so no later step has to run for a bad verdict to count.
    - name: Run the gate
      id: gate
      if: inputs.command != 'install'
      shell: bash
      env:
        VERIFY_SOUL_CACHE: ${{ steps.install.outputs.cache }}
        GATE_PROGRAM: ${{ steps.install.outputs.program }}
        GATE_COMMAND: ${{ inputs.command }}
        GATE_CONTRACT: ${{ inputs.contract }}
        GATE_OUT: ${{ inputs.out }}
        GATE_SNAPSHOT: ${{ inputs.snapshot }}
        GATE_BASE: ${{ inputs.base }}
        GATE_PREVIOUS: ${{ inputs.previous }}
        GATE_NO_PREVIOUS: ${{ inputs.no-previous }}
        GATE_STRICT: ${{ inputs.strict }}
        GATE_DEEP: ${{ inputs.deep }}
        GATE_SANDBOX: ${{ inputs.sandbox }}
        GATE_KEY: ${{ inputs.key }}
        GATE_TRUST_CONFIG: ${{ inputs.trust-config }}
      run: bash "$GITHUB_ACTION_PATH/.github/action/gate"

    - name: Save the build cache
      if: ${{ !cancelled() && steps.gate.outputs.reports && inputs.command == 'check' && inputs.cache == 'true' }}
      uses: actions/cache/save@v6
      with:
        path: ${{ steps.install.outputs.cache }}
        key: soul-build-${{ runner.arch }}-${{ github.job }}-${{ github.sha }}

    - name: Upload the findings
      if: ${{ !cancelled() && steps.gate.outputs.reports && inputs.upload-sarif == 'true' }}
      uses: github/codeql-action/upload-sarif@v4
      with:
        sarif_file: ${{ steps.gate.outputs.reports }}/gate.sarif
        category: verify-soul-contract/${{ inputs.contract }}
