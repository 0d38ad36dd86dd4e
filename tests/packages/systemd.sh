#!/bin/bash
# Installs, uses, upgrades and removes the deb and the rpm under real systemd, in a VM with no network that boots twice.
# Run it as root, with debootstrap, QEMU, lintian, rpm and rpmlint. Its arguments go to packaging/build.py.
# $HEARTH_PACKAGES names a folder that has the packages already, in old/ and with a higher version in new/.
set -eu
root=$(realpath "$(dirname "$0")/../..") work=$(mktemp -d)
system=${HEARTH_VM_ROOT:-$root/target/vm-root}
trap 'rm -rf "$work"' EXIT
. "$root/tests/packages/common.sh"

[ -e "$system/usr/bin/systemctl" ] || debootstrap --variant=minbase \
    --include=systemd,systemd-sysv,udev,dbus,linux-image-cloud-amd64,ca-certificates,curl,rpm,kmod,libpam-systemd bookworm "$system"
cp -a "$system" "$work/disk"
t=$work/disk/t
old_and_new "$root" "$t" deb rpm "$@"
cp "$root"/tests/packages/{common,guest,hub}.sh "$t"
write_case "$root" "$t"
cat >"$work/disk/etc/systemd/system/test.service" <<END
[Unit]
After=multi-user.target
SuccessAction=poweroff-force
FailureAction=poweroff-force
[Service]
Type=oneshot
ExecStart=/bin/bash /t/guest.sh
StandardOutput=file:/dev/ttyS1
END
mkfs.ext4 -q -F -d "$work/disk" "$work/disk.img" 4G
for _ in first second; do
    timeout 1800 qemu-system-x86_64 -accel tcg -cpu max -m 2048 -nic none -display none -vga none -no-reboot \
        -serial "file:$work/console" -serial file:/dev/stdout -kernel "$system"/boot/vmlinuz-* -initrd "$system"/boot/initrd.img-* \
        -drive "file=$work/disk.img,format=raw,if=virtio,cache=unsafe" \
        -append 'root=/dev/vda rw console=ttyS0 panic=-1 systemd.wants=test.service' | tee "$work/log"
    grep -q '^0 checks failed' "$work/log" || { tail -n 30 "$work/console"; exit 1; }
done
"$root/tests/packages/lint.sh" "$t/old"
