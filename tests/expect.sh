#!/bin/sh
# expect.sh PATTERN COMMAND...: passes if COMMAND succeeds and its output matches PATTERN. CTest checks only one.
pattern=$1
shift
output=$("$@")
status=$?
printf '%s\n' "$output"
[ "$status" -eq 0 ] && printf '%s\n' "$output" | grep -Eq "$pattern"
