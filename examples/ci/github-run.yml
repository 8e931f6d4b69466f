# Works on a task, and pushes the checked result as a branch. Save it in .github/workflows, and replace OWNER.
name: Agent

on:
  workflow_dispatch:
    inputs:
      task:
        description: The task, if not the one in PROMPT.md
      resume:
        description: Or the id of an earlier run of this workflow, to go on with its work

permissions:
  actions: read
  contents: write

jobs:
  work:
    runs-on: ubuntu-latest
    # Past ralphbox's own limits of 4 hours of work and 1 of waiting, so that it ends by itself.
    timeout-minutes: 330
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0

      - name: Fetch the earlier record
        if: inputs.resume != ''
        uses: actions/download-artifact@v4
        with:
          name: ralphbox
          path: ${{ runner.temp }}/earlier
          run-id: ${{ inputs.resume }}
          github-token: ${{ github.token }}

      - id: agent
        uses: OWNER/ralphbox@v0.1.0
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
        with:
          command: ${{ inputs.resume == '' && 'run' || format('resume "{0}/earlier/run.record"', runner.temp) }}
          prompt: ${{ inputs.resume == '' && inputs.task || '' }}
          args: --check 'make test' --max-cost 20 --max-wait 1h

      - name: Push the result
        if: steps.agent.outputs.branch != ''
        env:
          BRANCH: ${{ steps.agent.outputs.branch }}
        run: git push origin "$BRANCH"
