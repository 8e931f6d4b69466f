#!/usr/bin/env bash
# Writes the run's record and report, however the step before this one ended.
set -euo pipefail

# A cancelled job has five minutes in all.
if [ -e "$FOLDER.pid" ]; then
  timeout 120 tail --pid "$(cat "$FOLDER.pid")" --sleep-interval 0.1 --follow /dev/null || true
fi
# A queue has many runs, and keeps them in its state folder.
if [ -z "$RUN" ] || [[ $COMMAND == queue* ]]; then
  exit 0
fi

# Each is worth having without the others.
status=0
ralphbox stop "$RUN" >/dev/null || status=$?
ralphbox export "$RUN" -o "$FOLDER/run.record" || status=$?
ralphbox report "$RUN" -o "$FOLDER/report.html" || status=$?
exit "$status"
