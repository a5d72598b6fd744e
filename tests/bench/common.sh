#!/usr/bin/env bash
# Sourced by the scripts in this directory, whose first argument is the path of affine-bench.
set -euo pipefail
bench=$1
# shellcheck disable=SC2034
source_root=$(realpath "$(dirname "$0")/../..")
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
cd "$temporary_directory"

# assert_exit_status STATUS ARGUMENT...: runs $bench, and keeps its output in the file `out`.
assert_exit_status() {
    local status=0
    "$bench" "${@:2}" &>out || status=$?
    cat out
    ((status == $1)) || { echo "exit status is $status, expected $1" && exit 1; }
}

# assert_match_count COUNT PATTERN [FILE]
assert_match_count() {
    local count
    count=$(grep -acE -- "$2" "${3:-out}" || true)
    ((count == $1)) || { echo "$count lines match $2, expected $1" && exit 1; }
}

