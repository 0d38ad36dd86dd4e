#!/usr/bin/env python3
"""Builds the deb and the rpm, each with its NVRTC companion, and the MSI. docs/install.md lists the tools."""

import argparse
import gzip
import platform
import re
import shutil
import string
import tempfile
import time
from email.utils import formatdate
from pathlib import Path
from xml.sax.saxutils import quoteattr

from contents import ROOT, TARGET, WINDOWS, compile_all, metadata, notices, nvrtc, run

HERE = ROOT / "packaging"
FORMATS = ["deb", "rpm", "msi"]

# A package's files by path: their contents, or a file to copy.
Files = dict[str, bytes | Path]

# The default file's examples, as they are for the service.
SYSTEM_PATHS = {
    "/run/user/1000/hearth": "/run/hearth",
    "~/.local/share/hearth": "/var/lib/hearth",
    "~/.local/state/hearth": "/var/cache/hearth",
    "# ---- Addresses and folders\n": "# ---- Addresses and folders\n\n"
    "# systemd holds the port and the socket: change those two with `systemctl edit hearth.socket`.\n",
}


def lay_out(files: Files, root: Path) -> Path:
    for name, source in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source.read_bytes() if isinstance(source, Path) else source)
        path.chmod(0o755 if re.match("usr/bin/|DEBIAN/p", name) else 0o644)
    for folder in [root, *root.rglob("*/")]:
        if folder.is_dir():
            folder.chmod(0o755)
    return root


def under(folder: str, files: Files) -> Files:
    return {f"{folder}/{name}": source for name, source in files.items()}


def packed(text: bytes) -> bytes:
    return gzip.compress(text, 9, mtime=0)


def stripped(strip: str, binaries: list[Path], scratch: Path) -> Files:
    for binary in binaries:
        run(strip, "--remove-section=.comment", "-o", scratch / binary.name, binary)
    return {binary.name: scratch / binary.name for binary in binaries}


def licences(target: str) -> Files:
    return {"THIRD-PARTY.txt": notices(target).encode(), **{file.name: file for file in ROOT.glob("LICENSE-*")}}


def linux(options: argparse.Namespace, scratch: Path) -> dict[str, tuple[Files, Files]]:
    """For each package, the files that deb and rpm put in the same place, and its licences."""
    program, plugins = compile_all(options.profile, None)
    config = (ROOT / "config/hearth.toml").read_text("utf-8")
    for example, actual in SYSTEM_PATHS.items():
        config = config.replace(example, actual)
    pages = Path(tempfile.mkdtemp(dir=scratch))
    run(program, "manual", pages)
    files: Files = {
        **under("usr/bin", stripped("strip", [program], scratch)),
        **under("usr/lib/hearth", stripped("strip", plugins, scratch)),
        "etc/hearth/hearth.toml": config.encode(),
        **under("usr/lib/systemd/system", {unit.name: unit for unit in HERE.glob("systemd/hearth.*")}),
        **{f"usr/lib/{kind}.d/hearth.conf": HERE / f"systemd/{kind}.conf" for kind in ("sysusers", "tmpfiles")},
        **under("usr/share/man/man1", {f"{page.name}.gz": packed(page.read_bytes()) for page in pages.iterdir()}),
        **under("usr/share/doc/hearth", {page.name: page for page in [*ROOT.glob("docs/*"), ROOT / "CHANGELOG.md"]}),
        "usr/share/bash-completion/completions/hearth": run(program, "completions", "bash").encode(),
        "usr/share/fish/vendor_completions.d/hearth.fish": run(program, "completions", "fish").encode(),
        "usr/share/zsh/site-functions/_hearth": run(program, "completions", "zsh").encode(),
    }
    packages = {"hearth": (files, licences(f"{platform.machine()}-unknown-linux-gnu"))}
    if options.nvrtc:
        libraries: Files = {**nvrtc(platform.machine())}
        terms = {"License.txt": libraries.pop("License.txt")}
        packages["hearth-nvrtc"] = under("usr/lib/hearth", libraries), terms
    return packages


def deb(name: str, files: Files, terms: Files, options: argparse.Namespace, scratch: Path) -> None:
    entry = f"{name} ({options.version}-1) stable; urgency=medium\n\n  * See Hearth's CHANGELOG.md.\n\n"
    entry += f" -- {options.maintainer}  {formatdate(options.time).replace('-0000', '+0000')}\n"
    # Debian has Apache's text once for all packages.
    terms = {file: text for file, text in terms.items() if file != "LICENSE-APACHE"}
    terms["copyright"] = HERE / f"deb/{name}.copyright"
    files = {path.replace("zsh/site-functions", "zsh/vendor-completions"): source for path, source in files.items()}
    files |= under(f"usr/share/doc/{name}", {**terms, "changelog.Debian.gz": packed(entry.encode())})
    root = lay_out(files, scratch / "debian" / name)

    lay_out({"debian/control": b"", f"debian/{name}/DEBIAN/control": b""}, scratch)
    binaries = [*root.glob("usr/bin/*"), *root.glob("usr/lib/hearth/*")]
    fields = {
        "libraries": run("dpkg-shlibdeps", "--warnings=0", "-O", *binaries, cwd=scratch).strip().split("=", 1)[1],
        "arch": run("dpkg", "--print-architecture").strip(),
        "size": run("du", "-sk", "--apparent-size", root).split()[0],
    }
    control: Files = {
        "control": string.Template((HERE / f"deb/{name}.control").read_text())
        .substitute(vars(options) | fields)
        .encode(),
        "md5sums": run("md5sum", *files, cwd=root).encode(),
    }
    if name == "hearth":
        control |= {
            "conffiles": b"/etc/hearth/hearth.toml\n",
            **{script.name: script for script in HERE.glob("deb/p*")},
        }
    lay_out(under("DEBIAN", control), root)
    compression = ["-Zxz", "-z9"] if options.profile == "release" else ["-Zgzip", "-z1"]
    run("dpkg-deb", "--root-owner-group", *compression, "--build", root, options.out)


def rpm(name: str, files: Files, terms: Files, options: argparse.Namespace, scratch: Path) -> None:
    macros = {
        "tree": lay_out(files | under(f"usr/share/licenses/{name}", terms), scratch / "rpm" / name),
        "package_version": options.version,
        "maintainer": options.maintainer,
        "day": time.strftime("%a %b %d %Y", time.gmtime(options.time)),
        "_topdir": scratch / "rpmbuild",
        "_rpmdir": options.out,
        "_rpmfilename": "%%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm",
        "_binary_payload": "w6.xzdio" if options.profile == "release" else "w1.gzdio",
        "_buildhost": "localhost",
        "_build_id_links": "none",
        # The files go in as they are, and the libraries are for Hearth alone.
        "__os_install_post": "%{nil}",
        "__provides_exclude_from": "^/usr/lib/hearth/",
    }
    # rpm looks for what a library needs only if it is executable.
    run("chmod", "755", *Path(macros["tree"]).glob("usr/lib/hearth/*"))
    defines = (f"--define={macro} {value}" for macro, value in macros.items())
    run("rpmbuild", "--quiet", "-bb", *defines, HERE / f"rpm/{name}.spec")


def msi(options: argparse.Namespace, scratch: Path) -> None:
    program, plugins = compile_all(options.profile, WINDOWS)
    files = stripped("x86_64-w64-mingw32-strip", [program, *plugins], scratch) | licences(WINDOWS)
    # The linker adds parts of MinGW's C runtime.
    files["LICENSE-MinGW.txt"] = Path("/usr/share/doc/mingw-w64-common/copyright")
    source = files.pop(program.name)
    compiler: Files = {**nvrtc("win_amd64")} if options.nvrtc else {}
    compiler = {name.replace("License", "LICENSE-NVRTC"): content for name, content in compiler.items()}

    components = groups = ""
    for group, members in {"Files": files, "Nvrtc": compiler}.items():
        root, references = lay_out(members, Path(tempfile.mkdtemp(dir=scratch))), ""
        for name in members:
            key = re.sub(r"\W", "_", name)
            file = f'<File Id="{key}" Name="{name}" Source={quoteattr(f"{root.name}/{name}")} KeyPath="yes"/>'
            components += f'<Component Id="{key}" Guid="*" Win64="yes">{file}</Component>'
            references += f'<ComponentRef Id="{key}"/>'
        groups += f'<ComponentGroup Id="{group}">{references}</ComponentGroup>'
    fragment = f'<Fragment><DirectoryRef Id="INSTALLDIR">{components}</DirectoryRef>{groups}</Fragment>'
    (scratch / "files.wxs").write_text(f'<Wix xmlns="http://schemas.microsoft.com/wix/2006/wi">{fragment}</Wix>')

    assert isinstance(source, Path)
    package = options.out / f"hearth-{options.version}-x64.msi"
    defines = ["-D", f"Version={options.version}", "-D", f"Program={source.name}"]
    run("wixl", "-a", "x64", *defines, "-o", package, HERE / "msi/hearth.wxs", "files.wxs", cwd=scratch)
    for query in (HERE / "msi/path.sql").read_text().splitlines():
        run("msibuild", package, "-q", query)


def main() -> None:
    (version,) = (each["version"] for each in metadata("--no-deps")["packages"] if each["name"] == "hearth")
    stamp, author = run("git", "log", "-1", "--format=%ct %an <%ae>").strip().split(" ", 1)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", default=FORMATS, help="deb, rpm or msi; by default all")
    parser.add_argument("--profile", default="release", help="Cargo's profile; `dev` is quick, and for tests")
    parser.add_argument("--nvrtc", action=argparse.BooleanOptionalAction, default=True, help="package NVRTC too")
    parser.add_argument("--version", default=version, help="of the packages; by default the program's")
    parser.add_argument("--maintainer", default=author, help="NAME <ADDRESS>; by default the last commit's author")
    parser.add_argument("--out", type=lambda path: Path(path).resolve(), default=TARGET / "packages")
    options = parser.parse_args(namespace=argparse.Namespace(time=int(stamp)))
    for kind in options.formats:
        tool = {"deb": "dpkg-shlibdeps", "rpm": "rpmbuild", "msi": "wixl"}.get(kind)
        if tool is None or not shutil.which(tool):
            parser.error(f"{kind} needs {tool}, which is not installed" if tool else f"{kind} is no format")

    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        if makers := [maker for maker in (deb, rpm) if maker.__name__ in options.formats]:
            for name, (files, terms) in linux(options, Path(scratch)).items():
                for make in makers:
                    make(name, files, terms, options, Path(scratch))
        if "msi" in options.formats:
            msi(options, Path(scratch))
    print(*sorted(options.out.glob(f"*[-_]{options.version}-*")), sep="\n")


if __name__ == "__main__":
    main()
