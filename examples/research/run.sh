#!/bin/sh
# A report in a plain folder. Research needs the web, so the policy is `open`.
ralphbox workflow run research.yaml -p topic='leap seconds' --workdir report --image claude --policy open --apply "$@"
