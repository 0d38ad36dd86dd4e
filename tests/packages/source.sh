#!/bin/bash
# Installs the last commit with `cargo install`, and uses it outside any checkout. Its arguments go to Cargo: try --debug.
set -u
root=$(realpath "$(dirname "$0")/../..") work=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$work"' EXIT
. "$root/tests/packages/common.sh"

cd "$work" || exit
cargo install --locked --git "file://$root" hearth --root "$work" "$@" || exit
write_case "$root" "$work"
hearth=(env -i HOME="$work" bin/hearth --vram-mib 0 --socket "$work/socket")
"${hearth[@]}" serve --listen off 2>log &
check "the daemon starts" soon "${hearth[@]}" ps
check "add" "${hearth[@]}" add tiny.gguf
check "a completion matches the reference" \
    says "$(cat tokens)" curl -sS --unix-socket socket http://localhost/v1/completions --json @request.json
families=("$root"/plugins/*/)
check "all ${#families[@]} families are linked in" test "$("${hearth[@]}" doctor --json | grep -c '"file": null')" = ${#families[@]}
verdict
