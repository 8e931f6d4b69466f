#!/usr/bin/env bash
# The action's first step. Makes a folder for the results and, unless ralphbox is installed, names the build to use.
set -euo pipefail
mkdir -p "$RUNNER_TEMP/ralphbox"
echo "folder=$(mktemp -d "$RUNNER_TEMP/ralphbox/results-XXXXXX")" >>"$GITHUB_OUTPUT"

if ! command -v ralphbox >/dev/null; then
  cd "$GITHUB_ACTION_PATH"
  sources=$(find Cargo.* build.rs src images policies toolchains -type f -exec sha256sum {} + | sort | sha256sum)
  echo "build=ralphbox-build-${ImageOS:-$RUNNER_OS}-$RUNNER_ARCH-${sources:0:32}" >>"$GITHUB_OUTPUT"
  echo "$RUNNER_TEMP/ralphbox/bin" >>"$GITHUB_PATH"
fi
