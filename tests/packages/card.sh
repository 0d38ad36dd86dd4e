#!/bin/bash
# On a PC with an NVIDIA card, runs `hearth doctor` from the two debs in a folder, with no other NVRTC in reach.
# Nothing is installed or deleted: the PC's own libraries are covered up, and the network is cut, for this script alone.
set -u
[ "${2:-}" = inside ] || exec unshare $([ $UID = 0 ] || echo --map-root-user) --mount --net "$0" "$1" inside
root=$(realpath "$(dirname "$0")/../..") packages=$(realpath "$1") tree=$(realpath "$(mktemp -d)")
trap 'rm -rf "$tree"' EXIT
. "$root/tests/packages/common.sh"

shopt -s nullglob
IFS=: read -ra searched <<<"${LD_LIBRARY_PATH:-}"
mapfile -t python < <(python3 -c 'import sys; print(*(f"{folder}/nvidia" for folder in sys.path), sep="\n")')
{
    ldconfig -p | grep -o '/.*libnvrtc.*'
    find -H /usr/local/cuda* /opt/cuda* "${searched[@]}" "${python[@]}" -name 'libnvrtc*.so*' 2>/dev/null
} | xargs -rd '\n' realpath | sort -u | while read -r library; do
    mount --bind /dev/null "$library" && echo "hidden  $library"
done

doctor() { HOME=$tree "$tree/usr/bin/hearth" --config "$tree/etc/hearth/hearth.toml" --state-dir "$tree/state" doctor "$@"; }
dpkg-deb -x "$packages"/hearth_*.deb "$tree" || exit
# Its first lines will do, and it ends when they have been read.
check "without hearth-nvrtc, there is a card and no NVRTC" says 'no usable NVRTC.*none is in' eval 'doctor | head -n 5'

dpkg-deb -x "$packages"/hearth-nvrtc_*.deb "$tree" || exit
# The system's loader tells what it loads.
LD_DEBUG=libs LD_DEBUG_OUTPUT=$tree/loader doctor | tee "$tree/report"
check "with it, doctor finds no fault" test "${PIPESTATUS[0]}" = 0
check "  and has run the GPU's kernels" grep -E '^gpu kernels +([1-9][0-9]*) of \1 match' "$tree/report"
sed -n 's/.*calling init: \(.*libnvrtc.*\)/\1/p' "$tree"/loader.* | xargs -rd '\n' realpath | sort -u >"$tree/loaded"
sed 's/^/loaded  /' "$tree/loaded"
check "  with the packaged NVRTC alone" diff "$tree/loaded" <(realpath "$tree"/usr/lib/hearth/libnvrtc* | sort)
check "  and the packaged plugins" test "$(cat "$tree"/loader.* | grep -c 'calling init: /proc/self/fd/')" = \
    "$(find "$tree/usr/lib/hearth" -name 'libhearth_plugin_*' | wc -l)"
verdict
