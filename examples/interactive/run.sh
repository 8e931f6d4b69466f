#!/bin/sh
# Claude Code opens with the task. Leave it with /exit, and the check decides what lands.
ralphbox run --image claude --interactive --check 'grep -qx Hello greeting.txt' "$@"
