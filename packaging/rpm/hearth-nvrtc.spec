Name: hearth-nvrtc
Version: %{package_version}
Release: 1
Summary: NVIDIA's run-time compiler, for Hearth
License: LicenseRef-NVIDIA-CUDA-EULA
Group: System Environment/Libraries
Packager: %{maintainer}
Enhances: hearth

%description
Hearth compiles its GPU kernels for the card that it finds. With this package,
an NVIDIA driver is all that it needs.

%install
cp -a "%{tree}/." "%{buildroot}"

%files
/usr/lib/hearth
%license /usr/share/licenses/hearth-nvrtc

%changelog
* %{day} %{maintainer} - %{version}-1
- See Hearth's CHANGELOG.md.
