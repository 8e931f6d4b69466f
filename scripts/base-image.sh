#!/bin/sh
# Makes sure that the default base image can be had. Where no registry can be reached, it builds a
# stand-in from Debian's packages, which ralphbox then uses by itself.
set -eu
default=python:3.13-slim-bookworm
stand_in=ralphbox-base:local

if ! docker version >/dev/null 2>&1; then
  echo "error: cannot reach the Docker engine" >&2
  echo "hint: start Docker, and check that 'docker version' works" >&2
  exit 1
fi
for image in $stand_in $default; do
  if docker image inspect "$image" >/dev/null 2>&1; then exit 0; fi
done
if timeout 300 docker pull $default; then exit 0; fi

echo "Cannot pull $default. Building $stand_in from Debian's packages." >&2
if ! command -v mmdebstrap >/dev/null; then
  sudo=$([ "$(id -u)" = 0 ] || echo sudo)
  if ! { $sudo apt-get update -qq && $sudo apt-get install -qq -y mmdebstrap debian-archive-keyring; }; then
    echo "error: cannot install mmdebstrap, which builds that image" >&2
    echo "hint: install it and debian-archive-keyring, or make $default available" >&2
    exit 1
  fi
fi
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
# Without root, it works in a user namespace.
mmdebstrap --quiet --variant=minbase \
  --include=ca-certificates,git,make,python3,python3-pip,python3-venv bookworm - >"$folder/root.tar"
docker import "$folder/root.tar" $stand_in
