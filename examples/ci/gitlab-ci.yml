# Works on PROMPT.md, and pushes the checked result as a branch. Add it to .gitlab-ci.yml, and replace OWNER.
#
# It needs a privileged runner, GitLab 17 or later, and two masked variables: ANTHROPIC_API_KEY, and PROJECT_TOKEN with
# the scopes read_api and write_repository. To go on with an earlier job's work, set RESUME_JOB to that job's id.
agent:
  when: manual
  image: rust:1-bookworm
  services:
    - docker:28-dind
  timeout: 3h
  variables:
    DOCKER_HOST: tcp://docker:2376
    DOCKER_TLS_CERTDIR: /certs
    DOCKER_TLS_VERIFY: "1"
    DOCKER_CERT_PATH: /certs/client
    GIT_DEPTH: "0"
    # A job that reaches its own timeout uploads nothing.
    RUNNER_SCRIPT_TIMEOUT: 170m
    TOOL_VERSION: v0.1.0
    # Only the builds folder is still there in after_script.
    TOOL_ROOT: $CI_PROJECT_DIR/.ralphbox-ci
    XDG_STATE_HOME: $CI_PROJECT_DIR/.ralphbox-ci/state
  cache:
    key: ralphbox-$TOOL_VERSION
    paths: [.ralphbox-ci/bin, .ralphbox-ci/.crates*]
    when: always
  before_script:
    - cargo install --locked --root "$TOOL_ROOT" --git https://github.com/OWNER/ralphbox --tag "$TOOL_VERSION" ralphbox
  script:
    - export PATH="$TOOL_ROOT/bin:$PATH"
    # A run starts from all files that are not ignored.
    - echo '*' >"$TOOL_ROOT/.gitignore"
    # The runner's git config swaps in the job's token, which may not push. These settings outrank its rewrites, headers
    # and helpers. ci.skip: a pipeline would run the agent's code with the project's variables, before anyone has read it.
    - |
      push() {
        local url="${CI_PROJECT_URL%%://*}://ralphbox@${CI_PROJECT_URL#*://}.git"
        git -c remote.ralphbox.url=ralphbox-with-token -c remote.ralphbox.pushurl=ralphbox-with-token \
          -c "url.$url.insteadOf=ralphbox-with-token" -c "http.$url.extraHeader=" -c "http.$url.cookieFile=" \
          -c "http.$url.emptyAuth=true" -c credential.helper= \
          -c "credential.$CI_SERVER_URL.helper="'!printf "username=ralphbox\npassword=%s\n" "$PROJECT_TOKEN"; :' \
          push -o ci.skip ralphbox "$@"
      }
    # A token that may not push stops the job before the run is paid for.
    - push --dry-run --quiet "HEAD:refs/heads/ralphbox/job-$CI_JOB_ID"
    - |
      command=(run)
      if [ -n "$RESUME_JOB" ]; then
        curl --fail --silent --show-error --location --oauth2-bearer "$PROJECT_TOKEN" --output "$TOOL_ROOT/earlier.record" \
          "$CI_API_V4_URL/projects/$CI_PROJECT_ID/jobs/$RESUME_JOB/artifacts/ralphbox-results/run.record"
        command=(resume "$TOOL_ROOT/earlier.record")
      fi
    - ralphbox "${command[@]}" --check 'make test' --max-cost 20 --json >"$TOOL_ROOT/result.json"
    - branch=$(python3 -c 'import json, sys; print(json.load(sys.stdin)["branch"] or "")' <"$TOOL_ROOT/result.json")
    - if [ -n "$branch" ]; then push "$branch"; fi
  # Also after a cancel, which may kill ralphbox outright. The engine is still up, and `stop` takes the edits from it.
  after_script:
    - export PATH="$TOOL_ROOT/bin:$PATH"
    - mkdir -p ralphbox-results
    - ralphbox stop || true
    - ralphbox export -o ralphbox-results/run.record || true
    - ralphbox report -o ralphbox-results/report.html
  artifacts:
    when: always
    access: developer
    expire_in: 30 days
    paths: [ralphbox-results/]
