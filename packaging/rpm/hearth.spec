Name: hearth
Version: %{package_version}
Release: 1
Summary: Service for large mixture-of-experts models on one PC
License: MIT OR Apache-2.0
Group: Applications/Engineering
Packager: %{maintainer}
Requires: ca-certificates
Requires(post): systemd
Requires(preun): systemd
Requires(postun): systemd
Suggests: hearth-nvrtc

%description
Hearth runs GGUF language models with their dense weights and hot experts on
the GPU and the other experts in RAM. It speaks the OpenAI, Anthropic and
Ollama protocols.

%install
cp -a "%{tree}/." "%{buildroot}"

%post
systemd-sysusers hearth.conf
systemd-tmpfiles --create hearth.conf
if [ $1 -eq 1 ]; then
    systemctl --quiet enable hearth.socket hearth.service || :
    echo 'To use Hearth, join its group and log in again: sudo usermod -aG hearth $USER'
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    # The socket stays up, so clients wait through an upgrade.
    if [ $1 -eq 1 ]; then systemctl start hearth.service; else systemctl try-restart hearth.service; fi || :
fi

%preun
if [ $1 -eq 0 ]; then
    systemctl --quiet disable hearth.socket hearth.service || :
    if [ -d /run/systemd/system ]; then systemctl stop hearth.socket hearth.service || :; fi
fi

%postun
if [ -d /run/systemd/system ]; then systemctl daemon-reload || :; fi

%files
%dir /etc/hearth
%config(noreplace) /etc/hearth/hearth.toml
/usr/bin/hearth
/usr/lib/hearth
/usr/lib/systemd/system/*
/usr/lib/sysusers.d/*
/usr/lib/tmpfiles.d/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/doc/hearth
%doc /usr/share/man/man1/*
%license /usr/share/licenses/hearth

%changelog
* %{day} %{maintainer} - %{version}-1
- See CHANGELOG.md.
