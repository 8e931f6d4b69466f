#!/bin/sh
# Builds the image with the browser, tmux and the tests' other programs, unless it is up to date.
set -eu
here=$(dirname "$0")
image=ralphbox-test:programs
base=ralphbox-base:local
docker image inspect $base >/dev/null 2>&1 || base=python:3.13-slim-bookworm
inputs=$({ cat "$here"/*; docker image inspect -f '{{.Id}}' $base; } | sha256sum | cut -c1-16)

if [ "$(docker image inspect -f '{{index .Config.Labels "inputs"}}' $image 2>/dev/null)" != "$inputs" ]; then
  echo "Building $image" >&2
  docker build --quiet --network host --build-arg BASE=$base --label inputs="$inputs" -t $image "$here"
fi
