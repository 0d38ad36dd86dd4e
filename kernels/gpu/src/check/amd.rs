//! For tests: compiles kernels for AMD's cards, and reads the code that comes out.

use std::process::Command;

use crate::compile::on_all_cores;
use crate::hip::rtc::{figure, generation};
use crate::{Hiprtc, Options, Source};

/// The kernels that do the arithmetic: those that multiply bytes, and those that multiply halves.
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

/// What is wrong with `sources` on `arch`: compiler errors, missing instructions, spills, or for those that do the
/// arithmetic any use of the stack. Prints each kernel's registers. It takes hipRTC and `llvm-objdump`.
pub fn faults(arch: &str, sources: &[Source]) -> Vec<String> {
    let compiler = Hiprtc::find(&Options::default(), arch).expect("hipRTC is installed");
    let [dot, matrix] = match generation(arch) {
        Some(2) => ["v_dot4", "v_dot2"],
        _ => ["v_dot4_i32_iu8", "v_wmma_f32_16x16x16_f16"],
    };
    let fault = |source @ Source { name, text }: &Source| {
        let (code, takes) = match compiler.code_object(source) {
            Ok(compiled) => compiled,
            Err(error) => return Some(format!("{arch}: {error}")),
        };
        println!("{arch} {:3} registers {:4} stack  {name}", takes.registers, takes.stack);
        let [of_bytes, of_halves] = USERS.map(|users| users.contains(&name.as_str()));
        let floats = ["Format = F", "Format = BF"].iter().any(|format| text.contains(format));
        let wanted = (of_bytes && !floats).then_some(dot).or(of_halves.then_some(matrix));
        let fault = if figure(&code, ".wavefront_size") != Some(32) {
            "is not for waves of 32"
        } else if figure(&code, ".vgpr_spill_count") != Some(0) || (of_bytes || of_halves) && takes.stack > 0 {
            "spills, or keeps data on the stack"
        } else {
            &format!("lacks {}", wanted.filter(|instruction| !disassemble(&code).contains(instruction))?)
        };
        Some(format!("{arch}: {name} {fault}:\n{text}"))
    };
    on_all_cores(sources, fault).into_iter().flatten().collect()
}

fn disassemble(code: &[u8]) -> String {
    let file = tempfile::NamedTempFile::new().expect("there is a temporary folder");
    std::fs::write(&file, code).expect("it has room");
    let output = Command::new("llvm-objdump").arg("-d").arg(file.path()).output().expect("llvm-objdump is installed");
    String::from_utf8_lossy(&output.stdout).into()
}
