# What systemd.sh runs inside its VM, as root.
cd /t || exit
. ./common.sh
export HF_ENDPOINT=http://127.0.0.1:8000
config=/etc/hearth/hearth.toml models=/var/lib/hearth/models

as() { runuser -u "$1" -- env XDG_RUNTIME_DIR="/run/user/$(id -u "$1")" "${@:2}"; }
ask() { as "$1" curl -sS --unix-socket "${2:-/run/hearth/hearth.sock}" http://localhost/v1/completions --json @request.json; }
answers() { says "$(cat tokens)" ask "$@"; }
pid() { systemctl show --value -p MainPID hearth; }
gone() { ! systemctl is-active hearth.service hearth.socket && [ ! -e /usr/bin/hearth ] && [ ! -e /run/hearth/hearth.sock ]; }

finish() {
    [ $failures = 0 ] || journalctl -u hearth --no-pager -n 60
    verdict
    # For the serial port to drain.
    sleep 1
    exit
}

# upgrade COMMAND...: it restarts the daemon, and keeps the settings and the prompt cache.
upgrade() {
    local before=$(pid)
    check "upgrade" "$@"
    check "  a new process runs" test "$(pid)" != "$before" -a "$(pid)" != 0
    check "  the settings are kept" says nickname as ann hearth ls
    check "  the prompt cache is kept" says '"cached_tokens":2[0-9]{2}' ask ann
}

if [ -e rebooting ]; then
    echo "== after a reboot"
    check "the service runs unasked" systemctl is-active hearth
    check "a member gets a completion" answers ann
    finish
fi

systemd-run -q systemd-socket-activate -l 127.0.0.1:8000 --inetd --accept /bin/bash /t/hub.sh
for user in ann bob eve; do useradd -m $user; done

echo "== deb"
check "install" dpkg -i old/*.deb
check "the service runs" systemctl is-active hearth
[ $failures = 0 ] || finish
check "it starts at boot" says 'enabled.enabled' sh -c 'systemctl is-enabled hearth.service hearth.socket | xargs'
check "its user may use a GPU" says 'render.*video|video.*render' id hearth
check "its exposure is at most 3" systemd-analyze security --threshold=30 hearth
systemd-analyze security hearth | tail -n 1
usermod -aG hearth ann
usermod -aG hearth bob
check "a member pulls, even with a strict umask" as ann sh -c 'umask 077; hearth pull someone/tiny'
check "another member pulls beside it" as bob hearth pull someone/other
check "a member gets a completion" answers ann
check "so does the port" says "$(cat tokens)" curl -sS http://127.0.0.1:8437/v1/completions --json @request.json
check "connect names the port" says 127.0.0.1:8437 as ann hearth connect claude tiny
check "a member removes another's model" as ann hearth rm other
check "another user is refused" says "Couldn't connect" ask eve
check "  and told what to do" says 'usermod -aG hearth' as eve hearth ls
check "  and cannot write to the models" fails as eve touch $models/x
check "the plugins are the package's files" says /usr/lib/hearth/libhearth_plugin_qwen.so as ann hearth ps --json
check "the journal has fields" soon says 'WRITTEN=8' journalctl -u hearth -o verbose MODEL=tiny OUTCOME=finished

as ann cp tiny.gguf /home/ann/mine.gguf
as ann install -m 600 tiny.gguf /home/ann/private.gguf
as ann ln -s /home/ann/mine.gguf $models/linked.gguf
check "a link into a home gets advice" says 'permission denied.*hearth add' as ann hearth load linked
check "so does a path" says 'hearth add' as ann hearth run /home/ann/mine.gguf hello
rm $models/linked.gguf
check "add links a file" as ann sh -c "hearth add ~/mine.gguf && hearth load mine && test ~/mine.gguf -ef $models/mine.gguf"
check "add copies a private one" as ann sh -c 'umask 077; hearth add ~/private.gguf && hearth load private'

printf 'models_dir = ["%s", "/home/ann"]\n[aliases]\nnickname = "tiny"\n' $models >>$config
check "saving the settings applies them" soon says nickname as ann hearth ls
check "a folder in a home gets advice" says '/home/ann: permission denied.*hearth add' as ann hearth ls
check "systemctl reloads" systemctl reload hearth
before=$(pid)
kill -KILL "$before"
check "a client waits through a kill" answers ann
check "  and a new process runs" test "$(pid)" != "$before"

upgrade dpkg -i new/hearth_*.deb
check "remove" dpkg -r hearth hearth-nvrtc
check "  it is gone, and the settings stay" eval "gone && test -e $config"
check "purge" dpkg -P hearth
check "  the settings and the cache are gone" test ! -e $config -a ! -e /var/cache/hearth
check "  the models stay" cmp tiny.gguf $models/someone/tiny/tiny.gguf

echo "== rpm"
userdel hearth
# rpm's database knows nothing of what dpkg has installed.
check "install" rpm -i --nodeps old/*.rpm
check "the service runs, and starts at boot" sh -c 'systemctl is-active hearth && systemctl is-enabled hearth'
check "a member gets a completion" answers ann
printf '[aliases]\nnickname = "tiny"\n' >>$config
upgrade rpm -U --nodeps new/*.rpm
cp /usr/bin/hearth /t/alone
check "remove" rpm -e $(rpm -qa 'hearth*')
check "  it is gone" gone
check "  the models stay" cmp tiny.gguf $models/someone/tiny/tiny.gguf

echo "== the program alone, as cargo installs it"
loginctl enable-linger eve
soon systemctl is-active "user@$(id -u eve)"
hearth="/home/eve/my bin/hearth"
as eve install -D alone "$hearth"
check "a user installs a service" as eve "$hearth" service install
check "  pulls" as eve "$hearth" pull someone/tiny
check "  into the XDG folder" test -e /home/eve/.local/share/hearth/models/someone/tiny/tiny.gguf
check "  gets a completion" answers eve "/run/user/$(id -u eve)/hearth/hearth.sock"
check "  and removes the service" as eve "$hearth" service remove
check "  which ends it" says 'no daemon is running' as eve "$hearth" ps

check "the deb is installed again, for the next boot" eval 'dpkg -i new/hearth_*.deb && touch rebooting'
finish
