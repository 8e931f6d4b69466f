#!/bin/sh
# The loop: the first attempt fails its check, and the second reads why.
ralphbox run --image claude --check 'python3 -m unittest' "$@"
