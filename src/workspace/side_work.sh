# shellcheck shell=sh
# Lists, packs and restores the branches, tags, stashes and worktrees of the agent's repository.
# It runs in the sandbox. side_work.rs appends a call of one function.
#
# Each item is a line: KIND merged|apart ID TREE HEAD NAME. Only a worktree has a HEAD; others have `-`.
# A line `lost FOLDER` names a worktree whose latest edits ended with a container.

set -u
BUNDLE=.git/side-work.bundle

# Prints a tree of the files in a worktree. Takes its folder in .git, and its own.
write_tree() (
  export GIT_DIR="$PWD/$1" GIT_WORK_TREE="$2" GIT_INDEX_FILE=/tmp/ralphbox.index
  cp -p "$1/index" $GIT_INDEX_FILE || rm -f $GIT_INDEX_FILE
  # Status 1 says that some file could not be added, such as a repository with no commit.
  cd "$2" && { git add --all --ignore-errors || [ $? = 1 ]; } && git write-tree
)

# Prints the lines that one tree adds to another, but for those of only brackets and punctuation, each
# after the name of its file. A file without such lines counts as one.
added_lines() {
  git diff-tree -r -U0 --full-index --no-renames "$1" "$2" | awk '
    function finish() { if (file != "" && !has_lines) print file, object }
    /^diff / { finish(); file = $0; has_lines = 0; in_hunk = 0; object = ""; next }
    /^@@/ { in_hunk = 1 }
    !in_hunk && /^index / { object = $2; sub(/.*\./, "", object) }
    in_hunk && /^[-+]/ && /[^][ \t\r{}(),;+-]/ { has_lines = 1; if (/^\+/) print file, $0 }
    END { finish() }'
}

# Also fails if the image has no awk or grep, so that the item is reported.
have_no_line_in_common() {
  added_lines "$1" "$2" >/tmp/ralphbox.lines || return
  added_lines "$3" "$4" | grep -qFxf /tmp/ralphbox.lines
  [ $? = 1 ]
}

# Whether the workspace has the change from one commit to another: it has kept each line that was
# added, and brought back none that was removed.
files_have() {
  [ -s /tmp/ralphbox.tree ] || write_tree .git "$PWD" >/tmp/ralphbox.tree || return
  files=$(cat /tmp/ralphbox.tree)
  have_no_line_in_common "$1" "$2" "$files" "$2" && have_no_line_in_common "$2" "$1" "$2" "$files"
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
  files_have "$fork" "$1"
}

is_applied_stash() {
  files_have "$1^" "$1" || return
  untracked=$(commit_or_nothing "$1^3") || return 0
  files_have "$(git hash-object -t tree /dev/null)" "$untracked"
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
  # So does what a rebase under way has set aside.
  for file in .git/rebase-merge/autostash .git/rebase-apply/autostash; do
    [ ! -s $file ] || git stash store -m autostash "$(cat $file)"
  done
}

# The tags that the repository was given are packed, and are all in the start's history.
is_own_tag() {
  [ -e ".git/refs/tags/$1" ] || ! is_among "$1" "$old_tags"
}

list_refs() {
  old_tags=$(git for-each-ref --format='%(refname:lstrip=2)' --merged="$base" refs/tags | tr '\n' ' ')
  git for-each-ref --format='%(objectname) %(refname)' refs/heads refs/tags | while read -r id ref; do
    name=${ref#refs/*/}
    case $ref in
      refs/heads/main) ;;
      refs/heads/*) print_item branch "$id" - "$name" is_merged "$id" ;;
      *) ! is_own_tag "$name" || print_item tag "$id" - "$name" is_merged "$id" ;;
    esac
  done
}

list_stashes() {
  git log --walk-reflogs --format='%H %gs' refs/stash -- | while read -r id name; do
    print_item stash "$id" - "$name" is_applied_stash "$id"
  done
}

# Prints a commit of a worktree's files, on top of its HEAD. Takes its folder in .git, and its own.
commit_worktree() (
  tree=$(write_tree "$1" "$2") || return
  # The same files then make the same commit.
  export GIT_AUTHOR_DATE='@0 +0000' GIT_COMMITTER_DATE='@0 +0000'
  GIT_DIR=$1 git commit-tree -p HEAD -m "Files of $2" "$tree"
)

# What its branch has is listed with that branch.
is_merged_worktree() {
  case $2 in
    refs/*) files_have "$1^" "$1" ;;
    *) is_merged "$1" ;;
  esac
}

is_in_a_volume() {
  case $1 in "$PWD"/* | "$HOME"/*) ;; *) return 1 ;; esac
}

# Prints a commit of what the repository knows of a worktree whose files are gone: those that it was
# restored with, or else its index. Takes its folder in .git.
commit_lost_worktree() {
  last=$(GIT_DIR=$1 git rev-parse HEAD) || return
  if read -r restored <"$1/restored" && [ "$(git rev-parse "$restored^")" = "$last" ]; then
    echo "$restored"
  else
    git commit-tree -p "$last" -m "Index of a lost worktree" "$(GIT_DIR=$1 git write-tree || echo "$last^{tree}")"
  fi
}

# Gives a branch to the uncommitted edits that a worktree was restored with, unless they are its commit.
# Takes its folder in .git, and that commit.
keep_restored_edits() (
  read -r restored <"$1/restored" || return 0
  [ "$restored" != "$2" ] && ! git diff-tree --quiet "$restored^" "$restored" || return 0
  branch=worktree-$(git rev-parse --short "$restored")
  if git update-ref "refs/heads/$branch" "$restored" ''; then
    print_item branch "$restored" - "$branch" is_merged "$restored"
  fi
)

list_worktrees() {
  for admin in .git/worktrees/*; do
    read -r link <"$admin/gitdir" || continue
    # The path may be relative.
    folder=$(cd "$admin" && cd "${link%/.git}" && pwd) || folder=${link%/.git}
    if [ -e "$folder/.git" ]; then
      id=$(commit_worktree "$admin" "$folder") || return
    elif [ -d "$admin/saved" ]; then
      id=$(commit_worktree "$admin" "$PWD/$admin/saved") || return
    elif is_in_a_volume "$folder"; then
      # The agent has removed it.
      continue
    elif $is_new_container; then
      printf 'lost %s\n' "$folder"
      id=$(commit_lost_worktree "$admin") || continue
      keep_restored_edits "$admin" "$id"
    else
      # It could not be restored in this container, or the agent has removed it.
      id=$(cat "$admin/restored") || continue
    fi
    head=$(GIT_DIR=$admin git symbolic-ref -q HEAD | grep -vx refs/heads/main) || head=$(git rev-parse "$id^")
    print_item worktree "$id" "$head" "$folder" is_merged_worktree "$id" "$head"
  done
}

commit_or_nothing() {
  git rev-parse -q --verify "$1^{commit}"
}

# Takes the starting commit, the one that `main` was set to, the ids of the branches and of the other items
# that passing work has had merged, and whether the agent ran in another container.
list() {
  if ! git --git-dir=.git for-each-ref --count=1 >/dev/null; then
    echo unreadable
    return
  fi
  base=$(commit_or_nothing "$1")
  heads="$(commit_or_nothing HEAD) $(commit_or_nothing "$2")" merged_branches=$3 merged_others=$4 is_new_container=$5
  rm -f /tmp/ralphbox.tree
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
  if [ -n "$(git rev-list --objects -1 $refs --not $base)" ]; then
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
