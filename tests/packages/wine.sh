#!/bin/bash
# Installs, uses, upgrades and removes the MSI under Wine. Run it as root. Its arguments go to packaging/build.py.
# $HEARTH_PACKAGES names a folder that has the packages already, in old/ and with a higher version in new/.
set -u
root=$(realpath "$(dirname "$0")/../..") work=$(mktemp -d)
export WINEPREFIX=$work/wine WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml='
trap 'wineserver -k; wineserver -w; rm -rf "$work"' EXIT
. "$root/tests/packages/common.sh"

old_and_new "$root" "$work" msi "$@" || exit
write_case "$root" "$work"
cd "$work" || exit
c=$WINEPREFIX/drive_c
program="$c/Program Files/Hearth" data=$c/ProgramData/Hearth

wineboot -i >/dev/null 2>&1
wineserver -w
[ -e "$c/windows/system32/bcryptprimitives.dll" ] ||
    x86_64-w64-mingw32-gcc -shared "$root/tests/packages/prng.c" -ladvapi32 -o "$c/windows/system32/bcryptprimitives.dll"
wineserver -p
wine wineboot >/dev/null 2>&1

hearth() { wine "$program/hearth.exe" "$@" </dev/null; }
msiexec() { wine msiexec "$@" /qn >/dev/null 2>&1; }
# The port is the one that this daemon reports.
port() { hearth ps | grep -oE 'http://127.0.0.1:[0-9]+'; }
ask() { curl -sS "$(port)/v1/completions" --json @request.json; }
path() { wine reg query 'HKLM\System\CurrentControlSet\Control\Session Manager\Environment' /v PATH; }

# An administrator may leave settings before the install. Any free port will do.
mkdir -p "$data" && echo 'listen = "127.0.0.1:0"' >"$data/hearth.toml"
check "install" msiexec /i old/*.msi
[ $failures = 0 ] || { cat "$data/logs/hearth.log"; exit 1; }
check "the service runs" soon says 'STATE +: 4' wine sc query Hearth
check "as LocalService" says LocalService wine reg query 'HKLM\System\CurrentControlSet\Services\Hearth' /v ObjectName
check "its folder is in PATH" says 'Program Files.Hearth' path
check "it answers on the pipe, with a plugin's DLL loaded" says hearth_plugin_qwen.dll hearth ps --json
check "add puts a model under ProgramData" eval 'hearth add tiny.gguf && cmp tiny.gguf "$data/models/tiny.gguf"'
check "a completion matches the reference" says "$(cat tokens)" ask
check "it has a log" says 'listening on ....pipe.hearth' cat "$data/logs/hearth.log"
printf '[aliases]\r\nnickname = "tiny"\r\n' >>"$data/hearth.toml"
check "saving the settings applies them" soon says nickname hearth ls
check "doctor finds no fault" hearth doctor

# Wine's own display driver gives a budget of 3 GiB, and NVRTC is the MSI's.
x86_64-w64-mingw32-gcc -shared "$root/tests/packages/nvcuda.c" -ldxgi -ldxguid -o "$c/windows/system32/nvcuda.dll"
card() { WINE_D3D_CONFIG=renderer=no3d,VideoMemorySize=3072 hearth doctor | head -n 5; }
if [ -e "$program/nvrtc64_120_0.dll" ]; then
    check "the display driver's budget bounds a card" says 'Stand-in, sm_86, 80.00 GiB, 3.00 GiB free' eval 'DISPLAY_CARD=1 card'
    check "  but not one with another LUID" says '80.00 GiB free' card
else
    echo "skipped the display driver's budget, for which the MSI needs NVRTC"
fi
rm "$c/windows/system32/nvcuda.dll"

check "upgrade" msiexec /i new/*.msi
check "  the old service stopped in good order" says 'INFO +stopped' cat "$data/logs/hearth.log"
check "  the new one runs" soon says 'STATE +: 4' wine sc query Hearth
check "  the old package is gone" test "$(wine uninstaller --list | grep -c Hearth)" = 1
check "  the settings are kept" says nickname hearth ls
check "  the prompt cache is kept" says '"cached_tokens":2[0-9]{2}' ask
check "rm deletes a loaded model" eval 'cp tiny.gguf more.gguf && hearth add more.gguf && hearth load more && hearth rm more'

check "stop" wine net stop Hearth
check "  a command then starts a daemon of its own" says 'no models yet' hearth ls

# plant PART: a folder with settings and a plugin, of which that part is another user's. Wine shows a file's Unix owner.
plant() {
    rm -rf "$data" "$data".untrusted-*
    mkdir -p "$data"/{plugins,logs} && echo 'listen = "off" # planted' | tee "$data/hearth.toml" >"$data/plugins/planted.dll"
    chown nobody "$data/$1"
}
mv "$data" ours
for part in . hearth.toml plugins/planted.dll; do
    plant $part
    check "where another user has made ProgramData/Hearth/$part, the service does not run" \
        eval 'wine net start Hearth; soon says "STATE +: 1" wine sc query Hearth && test ! -e "$data/logs/hearth.log"'
    check "  the installer's step moves it aside" eval 'hearth service prepare && test -e "$data".untrusted-*/plugins/planted.dll'
    check "  takes nothing from it, and says so" eval 'fails grep -r planted "$data" && grep untrusted- "$data/logs/hearth.log"'
done
check "the default settings are written" says "is valid" hearth config check --config C:/ProgramData/Hearth/hearth.toml
rm -r "$data" && mv ours "$data"
check "in its own folder it runs again" eval 'wine net start Hearth; soon says nickname hearth ls'

check "uninstall" msiexec /x new/*.msi
check "  the service and the program are gone" eval 'fails says STATE wine sc query Hearth && test ! -e "$program/hearth.exe"'
check "  and the entry in PATH" fails says Hearth path
check "  the models stay" cmp tiny.gguf "$data/models/tiny.gguf"
[ $failures = 0 ] || cat "$data/logs/hearth.log"
verdict
