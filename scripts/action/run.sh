#!/usr/bin/env bash
# Runs ralphbox with the action's inputs, and stands between it and the signals of a cancelled job.
#
# The runner sends SIGINT, then SIGTERM after 7.5 seconds, and kills the step after 10. A second signal would end
# ralphbox at once. So it gets only one, and if it needs longer it outlives this step, and save.sh waits for it.
set -euo pipefail

# xargs reads quotes, and expands nothing.
if ! xargs printf '%s\0' <<<"$COMMAND $ARGS" >"$FOLDER.words"; then
  echo "error: the inputs 'command' and 'args' cannot be split into words" >&2
  echo "hint: close each quote on the line that opens it" >&2
  exit 2
fi
mapfile -d '' words <"$FOLDER.words"
if [ -n "$PROMPT" ]; then
  words+=(--prompt-file -)
fi

ralphbox "${words[@]}" <<<"$PROMPT" &
pid=$!
echo "$pid" >"$FOLDER.pid"

asked=
trap '[ -n "$asked" ] || kill -TERM "$pid" || true; asked=yes' INT
trap '[ -n "$asked" ] || kill -TERM "$pid" || true; exit 130' TERM

# A signal ends the first wait early.
status=0
wait "$pid" || status=$?
if [ -n "$asked" ]; then
  status=0
  wait "$pid" || status=$?
fi
rm "$FOLDER.pid"
exit "$status"
