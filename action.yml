name: llmbench gate
description: Measure an LLM server, and fail the build only on a real regression.
branding:
  icon: activity
  color: blue

inputs:
  measure:
    description: >-
      What follows `llmbench` to measure: a sweep, run or ab command without --out. Quotes group words; nothing is
      expanded. Leave it empty to judge a run that is already in `out`.
    default: ""
  out:
    description: The run folder. It gains gate.html, gate.md, gate.xml and gate.json.
    default: llmbench-run
  baseline:
    description: Run folders of the accepted build, one a line. `ab` needs none.
    default: ""
  max-regression:
    description: Limits as for --max-regression, such as 5%,ttft.p99=20%.
    default: ""
  slo:
    description: Objectives as for --slo, such as ttft.p99<500ms,errors<1%.
    default: ""
  noise:
    description: The noise between runs, as for --noise.
    default: ""
  fail-on-inconclusive:
    description: With false, an inconclusive verdict is a warning.
    default: "true"
  binary:
    description: >-
      An llmbench binary. Without it, an action that is named by a version's tag downloads that release's binary. Any
      other builds the client from its source, with the Rust version that llmbench needs where rustup can install it.
    default: ""

outputs:
  verdict:
    description: pass, fail or inconclusive
    value: ${{ steps.gate.outputs.verdict }}

runs:
  using: composite
  steps:
    - name: Install llmbench
      if: inputs.binary == ''
      shell: bash
      run: '"$GITHUB_ACTION_PATH/action/install.sh"'
      env:
        ACTION_REPOSITORY: ${{ github.action_repository }}
        ACTION_REF: ${{ github.action_ref }}
    - name: Measure and gate
      id: gate
      shell: bash
      run: '"$GITHUB_ACTION_PATH/action/gate.sh"'
      env:
        LLMBENCH: ${{ inputs.binary || format('{0}/llmbench/bin/llmbench', runner.temp) }}
        MEASURE: ${{ inputs.measure }}
        RUN_FOLDER: ${{ inputs.out }}
        BASELINE: ${{ inputs.baseline }}
        MAX_REGRESSION: ${{ inputs.max-regression }}
        SLO: ${{ inputs.slo }}
        NOISE: ${{ inputs.noise }}
        FAIL_ON_INCONCLUSIVE: ${{ inputs.fail-on-inconclusive }}
