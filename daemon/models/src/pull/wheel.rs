//! Fetches a vendor's own libraries, which an install may lack, from pinned addresses.

use std::env::consts::{ARCH, OS};
use std::fs::{self, File};
use std::io;
use std::path::Path;

use ureq::Body;
use ureq::http::Response;

use super::Progress;
use super::download::{self, Origin};
use super::hub::{Remote, agent};
use crate::{Error, Result};

/// A zip archive on the web and the files that are wanted from it, or else a single library.
#[derive(Clone, Copy, Debug)]
pub struct Wheel<'a> {
    /// Where it is.
    pub url: &'a str,
    /// Its bytes.
    pub size: u64,
    /// Its checksum, in hex.
    pub sha256: &'a str,
    /// Paths in the archive. They appear in this order, so the one that others look for comes last. None
    /// for a file that is wanted as it is.
    pub members: &'a [&'a str],
}

impl Wheel<'_> {
    /// NVIDIA's `nvidia-cuda-nvrtc-cu12` 12.9.86 for this platform, whose code runs on drivers 525 and later.
    pub fn nvrtc() -> Option<Wheel<'static>> {
        const LICENSE: &str = "nvidia_cuda_nvrtc_cu12-12.9.86.dist-info/licenses/License.txt";
        const LINUX: &[&str] =
            &[LICENSE, "nvidia/cuda_nvrtc/lib/libnvrtc-builtins.so.12.9", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"];
        Some(match (OS, ARCH) {
            ("linux", "x86_64") => Wheel {
                url: "https://files.pythonhosted.org/packages/b8/85/\
                    e4af82cc9202023862090bfca4ea827d533329e925c758f0cde964cb54b7/\
                    nvidia_cuda_nvrtc_cu12-12.9.86-py3-none-manylinux2010_x86_64.manylinux_2_12_x86_64.whl",
                size: 89_568_129,
                sha256: "210cf05005a447e29214e9ce50851e83fc5f4358df8b453155d5e1918094dcb4",
                members: LINUX,
            },
            ("linux", "aarch64") => Wheel {
                url: "https://files.pythonhosted.org/packages/64/eb/\
                    c2295044b8f3b3b08860e2f6a912b702fc92568a167259df5dddb78f325e/\
                    nvidia_cuda_nvrtc_cu12-12.9.86-py3-none-manylinux2014_aarch64.manylinux_2_17_aarch64.whl",
                size: 44_528_905,
                sha256: "096d4de6bda726415dfaf3198d4f5c522b8e70139c97feef5cd2ca6d4cd9cead",
                members: LINUX,
            },
            ("windows", "x86_64") => Wheel {
                url: "https://files.pythonhosted.org/packages/52/de/\
                    823919be3b9d0ccbf1f784035423c5f18f4267fb0123558d58b813c6ec86/\
                    nvidia_cuda_nvrtc_cu12-12.9.86-py3-none-win_amd64.whl",
                size: 76_408_187,
                sha256: "72972ebdcf504d69462d3bcd67e7b81edd25d0fb85a2c46d3ea3517666636349",
                members: &[
                    LICENSE,
                    "nvidia/cuda_nvrtc/bin/nvrtc-builtins64_129.dll",
                    "nvidia/cuda_nvrtc/bin/nvrtc64_120_0.dll",
                ],
            },
            _ => return None,
        })
    }

    /// AMD's hipRTC of ROCm 6.4 for Windows, whose driver lacks it, in the order to install them. AMD publishes these
    /// files with its Orochi library, and the sizes and checksums are those of that commit's Git LFS pointers.
    pub fn hiprtc() -> &'static [Wheel<'static>] {
        macro_rules! library {
            ($name:literal, $size:literal, $sha256:literal) => {
                Wheel {
                    url: concat!(
                        "https://media.githubusercontent.com/media/GPUOpen-LibrariesAndSDKs/Orochi/",
                        "a6eb6134f9bb6d4220355682ed61a4cb6572673a/contrib/bin/win64/",
                        $name,
                        "0604.dll"
                    ),
                    size: $size,
                    sha256: $sha256,
                    members: &[],
                }
            };
        }
        &[
            library!("amd_comgr", 121_159_576, "face8405d08135bcf307687b5aedca3061396220f43a0c4bffe134662ff5851d"),
            library!("hiprtc-builtins", 1_113_496, "c792d7940ad54166f116400f14d393c4e564eadf39428a0b5c56d0b4746accc0"),
            library!("hiprtc", 1_922_968, "c0e5913442de957f3faa1133ceedd1a8000831cbc32347bf63f03915b58a6446"),
        ]
    }

    /// Puts the members into `folder` under their bare names, once the archive's checksum is right. Blocks, and resumes
    /// an earlier attempt.
    pub fn install(&self, folder: &Path, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        let lock = fs::create_dir_all(folder).and_then(|()| File::create(folder.join(".lock")));
        let _lock = lock.and_then(|lock| lock.lock().map(|()| lock)).map_err(Error::io(folder))?;
        let file = Remote::large(self.url, self.size, self.sha256);
        if self.members.is_empty() {
            return download::all(self, &[&file], folder, 0, progress);
        }
        // Libraries deflate to well over a third.
        download::all(self, &[&file], folder, 3 * self.size, progress)?;
        let path = folder.join(file.name());
        self.unpack(&path, folder).and_then(|()| fs::remove_file(&path)).map_err(Error::io(&path))
    }

    fn unpack(&self, archive: &Path, folder: &Path) -> io::Result<()> {
        let archive = rawzip::ZipArchive::from_slice(fs::read(archive)?).map_err(io::Error::other)?;
        for member in self.members {
            let entry = archive.entries().flatten().find(|entry| entry.file_path().as_ref() == member.as_bytes());
            let entry = entry.ok_or_else(|| io::Error::other(format!("{member} is missing")))?;
            let entry = archive.get_entry(entry.wayfinder()).map_err(io::Error::other)?;
            let partial = folder.join(".unpacking");
            let mut file = File::create(&partial)?;
            io::copy(&mut entry.verifying_reader(flate2::bufread::DeflateDecoder::new(entry.data())), &mut file)?;
            file.sync_all()?;
            fs::rename(partial, folder.join(member.rsplit('/').next().unwrap_or(member)))?;
        }
        Ok(())
    }
}

impl Origin for Wheel<'_> {
    fn open(&self, _: &Remote, start: u64) -> Result<Response<Body>, ureq::Error> {
        agent().get(self.url).header("range", format!("bytes={start}-")).call()
    }

    fn explain(&self, error: ureq::Error) -> Error {
        Error::Pull(format!("cannot fetch {}: {error}", self.url))
    }
}
