#!/bin/sh
# The prompt names IMPLEMENTATION_PLAN.md, so the run ends when its boxes are ticked.
ralphbox run --image claude --check 'python3 -m unittest' "$@"
