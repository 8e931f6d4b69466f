# Turns labelled issues into pull requests. Save it in .github/workflows, and replace OWNER.
name: Agent queue

on:
  schedule:
    - cron: "7,37 * * * *"
  workflow_dispatch:

# The queue's lock holds on one machine only. This keeps two jobs from taking the same task.
concurrency:
  group: ralphbox-queue
  cancel-in-progress: false

permissions:
  contents: write
  issues: write
  pull-requests: write

jobs:
  queue:
    # A cache belongs to its branch, so a job on another one would have a state of its own.
    if: github.event_name == 'schedule' || github.ref_name == github.event.repository.default_branch
    runs-on: ubuntu-latest
    timeout-minutes: 330
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0

      # A cache cannot be changed. Each job restores the newest, and saves its own.
      - name: Restore the queue's state
        id: state
        uses: actions/cache/restore@v4
        with:
          path: ~/.local/state/ralphbox
          key: ralphbox-state-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: ralphbox-state-

      - uses: OWNER/ralphbox@v0.1.0
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          GITHUB_TOKEN: ${{ github.token }}
        with:
          command: queue run --source github --once
          args: --jobs 2 --check 'make test' --max-cost 10

      - name: Keep the queue's state
        if: always() && steps.state.outcome == 'success'
        uses: actions/cache/save@v4
        with:
          path: ~/.local/state/ralphbox
          key: ${{ steps.state.outputs.cache-primary-key }}
