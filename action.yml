name: ralphbox
description: Runs a coding agent in a loop, in a sandbox, and lands only work that passes your checks
branding:
  icon: box
  color: blue

inputs:
  command:
    description: The ralphbox command, such as `resume FILE` or `queue run --source github --once`
    default: run
  args:
    description: Its flags. Quotes group words as in a shell, and nothing is expanded
    default: ""
  prompt:
    description: The task, in place of PROMPT.md. It may be any text
    default: ""
  working-directory:
    description: Where to run it
    default: .
  artifact:
    description: The name under which the record and the report are uploaded. If it is empty, they are not
    default: ralphbox

outputs:
  run:
    description: The run's id
    value: ${{ steps.run.outputs.run }}
  outcome:
    description: complete, error, limit, stuck, blocked or interrupted
    value: ${{ steps.run.outputs.outcome }}
  reason:
    description: Why it ended, on one line. It may be the agent's words
    value: ${{ steps.run.outputs.reason }}
  iterations:
    description: How many there were
    value: ${{ steps.run.outputs.iterations }}
  branch:
    description: The result's branch in the checkout, if anything landed
    value: ${{ steps.run.outputs.branch }}
  commit:
    description: That branch's tip
    value: ${{ steps.run.outputs.commit }}
  checked:
    description: Whether the result passed the checks
    value: ${{ steps.run.outputs.checked }}
  cost_usd:
    description: The spend, if it was metered
    value: ${{ steps.run.outputs.cost_usd }}
  tokens:
    description: JSON with the input and output tokens
    value: ${{ steps.run.outputs.tokens }}
  folder:
    description: Holds run.record and report.html
    value: ${{ steps.prepare.outputs.folder }}

runs:
  using: composite
  steps:
    - name: Prepare
      id: prepare
      shell: bash
      run: '"$GITHUB_ACTION_PATH/scripts/action/prepare.sh"'

    - name: Restore the build
      id: cache
      if: steps.prepare.outputs.build != ''
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/ralphbox/bin
        key: ${{ steps.prepare.outputs.build }}

    - name: Build ralphbox
      if: steps.prepare.outputs.build != '' && steps.cache.outputs.cache-hit != 'true'
      shell: bash
      # From there, the project's own toolchain file and Cargo settings do not apply.
      working-directory: ${{ github.action_path }}
      run: cargo install --locked --path . --root "$RUNNER_TEMP/ralphbox" --target-dir "$RUNNER_TEMP/ralphbox/target"

    - name: Keep the build
      if: steps.prepare.outputs.build != '' && steps.cache.outputs.cache-hit != 'true'
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/ralphbox/bin
        key: ${{ steps.prepare.outputs.build }}

    - name: Run ralphbox
      id: run
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        COMMAND: ${{ inputs.command }}
        ARGS: ${{ inputs.args }}
        PROMPT: ${{ inputs.prompt }}
        FOLDER: ${{ steps.prepare.outputs.folder }}
      # A cancelled job signals only the step's first process.
      run: exec "$GITHUB_ACTION_PATH/scripts/action/run.sh"

    - name: Save the record and the report
      if: always() && steps.prepare.outputs.folder != ''
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        COMMAND: ${{ inputs.command }}
        RUN: ${{ steps.run.outputs.run }}
        FOLDER: ${{ steps.prepare.outputs.folder }}
      run: '"$GITHUB_ACTION_PATH/scripts/action/save.sh"'

    - name: Upload them
      if: always() && steps.prepare.outputs.folder != '' && inputs.artifact != ''
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.prepare.outputs.folder }}
        if-no-files-found: ignore
        overwrite: true
