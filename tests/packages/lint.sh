#!/bin/bash
# Checks the debs and rpms in a folder without installing them: lintian, rpmlint, the unit's sandbox, and the program.
set -u
root=$(realpath "$(dirname "$0")/../..") packages=$(realpath "$1") tree=$(mktemp -d)
trap 'rm -rf "$tree"' EXIT
. "$root/tests/packages/common.sh"

check "lintian finds no error" lintian --fail-on error "$packages"/*.deb
check "rpmlint finds no error" says ' 0 errors' rpmlint --config "$root/packaging/rpm/rpmlint.toml" "$packages"/*.rpm

dpkg-deb -x "$packages"/hearth_*.deb "$tree"
check "the unit's exposure is at most 3" \
    systemd-analyze security --offline=true --threshold=30 "$tree/usr/lib/systemd/system/hearth.service"
hearth=("$tree/usr/bin/hearth" --config "$tree/etc/hearth/hearth.toml" --state-dir "$tree/state" --vram-mib 0)
check "the packaged settings are valid" "${hearth[@]}" config check
check "doctor finds no fault" "${hearth[@]}" doctor
report=$("${hearth[@]}" doctor --json)
for family in "$root"/plugins/*/; do
    library=usr/lib/hearth/libhearth_plugin_$(basename "$family" | tr - _).so
    check "$library loads" grep -qF "$tree/$library" <<<"$report"
    check "and is in the rpm" says "$library" rpm -qlp "$packages"/hearth-[0-9]*.rpm
done
verdict
