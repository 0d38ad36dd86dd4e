//! For tests: compiles kernels for AMD's cards, and reads the code that comes out.

use std::process::Command;

use crate::compile::on_all_cores;
use crate::hip::rtc::figure;
use crate::{Hiprtc, Options, Source};

/// An instruction set of each kind, with its instructions for products of bytes and of halves.
pub const TARGETS: [(&str, [&str; 2]); 4] = [
    ("gfx1030", ["v_dot4", "v_dot2"]),
    ("gfx1100", ["v_dot4_i32_iu8", "v_wmma_f32_16x16x16_f16"]),
    ("gfx1151", ["v_dot4_i32_iu8", "v_wmma_f32_16x16x16_f16"]),
    ("gfx1201", ["v_dot4_i32_iu8", "v_wmma_f32_16x16x16_f16"]),
];

/// The kernels that must have each of those two instructions.
const USERS: [&[&str]; 2] = [
    &["primitives", "products", "experts_begin", "experts_end"],
    &[
        "attention_attend",
        "delta_chunks",
        "delta_states",
        "gemm_kernel",
        "experts_widen",
        "experts_narrow",
        "attend_list_kernel",
        "score",
    ],
];

/// It keeps the queries of 64 heads in registers, and spills up to 760 bytes.
const KNOWN_TO_SPILL: &str = "score";

/// What is wrong with `sources`: compiler errors, spills, missing instructions. Prints each kernel's registers. Each is
/// compiled for every target, or with `quick` for one, in turn. It takes hipRTC and `llvm-objdump`.
pub fn faults(sources: &[Source], quick: bool) -> Vec<String> {
    let compilers = TARGETS.map(|(arch, _)| Hiprtc::find(&Options::default(), arch).expect("hipRTC is installed"));
    let mut sources = Vec::from_iter(sources);
    sources.sort_by_key(|source| (&source.name, &source.text));
    sources.dedup();
    let jobs = (0..sources.len()).flat_map(|index| (0..4).map(move |target| (index, target)));
    let jobs = Vec::from_iter(jobs.filter(|(index, target)| !quick || index % 4 == *target));
    let fault = |&(index, target): &(usize, usize)| {
        let (source @ Source { name, text }, (arch, instructions)) = (sources[index], TARGETS[target]);
        let (code, takes) = match compilers[target].code_object(source) {
            Ok(compiled) => compiled,
            Err(error) => return Some(format!("{arch}: {error}")),
        };
        println!("{arch} {:3} registers {:4} stack  {name}", takes.registers, takes.stack);
        let listing = disassemble(&code);
        let floats = ["Format = F", "Format = BF"].iter().any(|format| text.contains(format));
        let mut wanted = instructions.iter().zip(USERS).filter(|(_, users)| !floats && users.contains(&name.as_str()));
        match wanted.find(|(instruction, _)| !listing.contains(**instruction)) {
            Some((instruction, _)) => Some(format!("{arch}: {name} lacks {instruction}:\n{text}")),
            None => (name != KNOWN_TO_SPILL && figure(&code, ".vgpr_spill_count") != Some(0))
                .then(|| format!("{arch}: {name} spills:\n{text}")),
        }
    };
    on_all_cores(&jobs, fault).into_iter().flatten().collect()
}

fn disassemble(code: &[u8]) -> String {
    let file = tempfile::NamedTempFile::new().expect("there is a temporary folder");
    std::fs::write(&file, code).expect("it has room");
    let output = Command::new("llvm-objdump").arg("-d").arg(file.path()).output().expect("llvm-objdump is installed");
    String::from_utf8_lossy(&output.stdout).into()
}
