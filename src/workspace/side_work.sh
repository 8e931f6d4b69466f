# shellcheck shell=sh
# Lists, packs and restores the branches, tags, stashes and worktrees of the agent's repository.
# It runs in the sandbox. side_work.rs appends a call of one function.
#
# Each item is a line: KIND merged|apart ID TREE HEAD NAME. Only a worktree has a HEAD; others have `-`.

set -u
BUNDLE=.git/side-work.bundle

# Whether the workspace's files have the change that is on standard input.
files_have() {
  cat >/tmp/ralphbox.patch
  ! [ -s /tmp/ralphbox.patch ] || git apply --reverse --check /tmp/ralphbox.patch
}

is_among() {
  case " $2 " in *" $1 "*) ;; *) return 1 ;; esac
}

is_in_history() {
  # shellcheck disable=SC2086 # Each is a list of ids.
  [ -z "$(git rev-list --ignore-missing -1 "$1" --not $heads $merged_branches)" ]
}

is_merged() {
  is_in_history "$1" && return
  # shellcheck disable=SC2086
  fork=$(git merge-base "$1" $heads) || return
  git diff-tree -p --binary "$fork" "$1" | files_have
}

is_applied_stash() {
  {
    git diff-tree -p --binary "$1^" "$1"
    git diff-tree -p --binary --root --no-commit-id "$1^3"
  } | files_have
}

# Takes KIND ID HEAD NAME, and then a command that succeeds if the item is merged.
print_item() {
  kind=$1 id=$2 head=$3 name=$4 state=apart
  shift 4
  if is_among "$id" "$merged_others" || "$@" </dev/null; then state=merged; fi
  tree=$(git rev-parse "$id^{tree}") || return 0
  printf '%s %s %s %s %s %s\n' "$kind" "$state" "$id" "$tree" "$head" "$name"
}

# ralphbox moves `main` and HEAD, so commits that only those led to get a branch.
name_loose_commits() {
  if main=$(git rev-parse -q --verify refs/heads/main) && ! is_merged "$main"; then
    git update-ref "refs/heads/main-$(git rev-parse --short "$main")" "$main"
  fi
  git reflog --format=%gs | sed -n 's/^checkout: moving from \([0-9a-f]\{40,\}\) to .*/\1/p' |
    while read -r left; do
      if [ -n "$(git rev-list -1 "$left" --not --branches --tags)" ] && ! is_merged "$left"; then
        git update-ref "refs/heads/detached-$(git rev-parse --short "$left")" "$left"
      fi
    done
  rm -f .git/logs/HEAD
}

list_refs() {
  {
    git for-each-ref --format='branch %(objectname) %(refname:lstrip=2)' refs/heads
    [ -z "$base" ] ||
      git for-each-ref --format='tag %(objectname) %(refname:lstrip=2)' --no-merged="$base" refs/tags
  } | while read -r kind id name; do
    [ "$kind $name" = 'branch main' ] || print_item "$kind" "$id" - "$name" is_merged "$id"
  done
}

list_stashes() {
  git log --walk-reflogs --format='%H %gs' refs/stash -- | while read -r id name; do
    print_item stash "$id" - "$name" is_applied_stash "$id"
  done
}

# Prints a commit of a worktree's files, on top of its HEAD. Takes its folder in .git, and its own.
commit_worktree() (
  export GIT_DIR="$PWD/$1" GIT_WORK_TREE="$2" GIT_INDEX_FILE=/tmp/ralphbox.index
  # The same files then make the same commit.
  export GIT_AUTHOR_DATE='@0 +0000' GIT_COMMITTER_DATE='@0 +0000'
  cp -p "$1/index" $GIT_INDEX_FILE || rm -f $GIT_INDEX_FILE
  cd "$2" && git add --all && git commit-tree -p HEAD -m "Files of $2" "$(git write-tree)"
)

# What its branch has is listed with that branch.
is_merged_worktree() {
  case $2 in
    refs/*) git diff-tree -p --binary "$1^" "$1" | files_have ;;
    *) is_merged "$1" ;;
  esac
}

list_worktrees() {
  for admin in .git/worktrees/*; do
    folder=$(cd "$admin" && realpath -m "$(dirname "$(cat gitdir)")") || continue
    if [ -e "$folder/.git" ]; then
      id=$(commit_worktree "$admin" "$folder") || return
    else
      # /tmp went with an earlier container. Any other folder was removed by the agent.
      case $folder in /tmp/*) id=$(cat "$admin/restored") || continue ;; *) continue ;; esac
    fi
    head=$(GIT_DIR=$admin git symbolic-ref -q HEAD | grep -vx refs/heads/main) || head=$(git rev-parse "$id^")
    print_item worktree "$id" "$head" "$folder" is_merged_worktree "$id" "$head"
  done
}

commit_or_nothing() {
  git rev-parse -q --verify "$1^{commit}"
}

# Takes the starting commit, the one that `main` was set to, and the ids that were merged last time.
list() {
  if ! git --git-dir=.git for-each-ref --count=1 >/dev/null; then
    echo unreadable
    return
  fi
  base=$(commit_or_nothing "$1")
  heads="$(commit_or_nothing HEAD) $(commit_or_nothing "$2")" merged_branches=$3 merged_others=$4
  name_loose_commits
  list_refs
  list_stashes
  list_worktrees
}

# Reads items. Prints `packed` if they have any commit that this one lacks.
pack() {
  set -e
  refs='' number=0
  while read -r kind _ id _ _ name; do
    case $kind in
      branch) ref=refs/heads/$name ;;
      tag) ref=refs/tags/$name ;;
      *)
        number=$((number + 1)) ref=refs/side/$kind-$number
        git update-ref "$ref" "$id"
        ;;
    esac
    refs="$refs $ref"
  done
  base=$(commit_or_nothing "$1") || true
  # shellcheck disable=SC2086 # A ref's name has no space or wildcard.
  if [ -n "$(git rev-list -1 $refs --not $base)" ]; then
    git bundle create $BUNDLE $refs --not $base
    echo packed
  fi
  rm -rf .git/refs/side
}

# Takes a commit of its files, its HEAD and its folder. Files that are still there stay.
restore_worktree() (
  set -e
  mkdir -p .git/worktrees
  admin=$(mktemp -d "$PWD/.git/worktrees/XXXXXX")
  case $2 in refs/*) echo "ref: $2" ;; *) echo "$2" ;; esac >"$admin/HEAD"
  echo ../.. >"$admin/commondir"
  echo "$1" >"$admin/restored"
  printf '%s/.git\n' "$3" >"$admin/gitdir"
  if [ -e "$3/.git" ]; then has_files=true; else has_files=false; fi
  mkdir -p "$3"
  echo "gitdir: $admin" >"$3/.git"
  $has_files || git -C "$3" read-tree --reset -u "$1"
  git -C "$3" reset -q
)

# Reads items, with the oldest stash first and the worktrees last, into a repository that has none.
restore() {
  status=0
  if [ -e $BUNDLE ]; then
    git bundle unbundle $BUNDLE </dev/null || status=1
    rm $BUNDLE
  fi
  while read -r kind _ id _ head name; do
    case $kind in
      branch) git update-ref "refs/heads/$name" "$id" ;;
      tag) git update-ref "refs/tags/$name" "$id" ;;
      stash) git update-ref --create-reflog -m "$name" refs/stash "$id" ;;
      worktree) restore_worktree "$id" "$head" "$name" ;;
    esac
    status=$((status + $?))
  done
  [ $status = 0 ]
}
