//! A kernel's source, and the headers that it can include.

use std::fmt::Write;

use crate::{Capabilities, formats};

macro_rules! headers {
    ($($name:literal,)*) => { &[$(($name, include_str!(concat!("../../source/", $name)))),*] };
}

/// The files of `source/`.
#[rustfmt::skip]
pub(crate) const HEADERS: &[(&str, &str)] = headers![
    "amd.cuh",
    "amd_matrix.cuh",
    "attention.cuh",
    "attention_jobs.cuh",
    "blocks.cuh",
    "conv.cuh",
    "cuda.cuh",
    "delta.cuh",
    "delta_chunks.cuh",
    "emulator/dialect.cuh",
    "emulator/fibers.cuh",
    "emulator/primitives.cuh",
    "emulator/rdna.cuh",
    "edges.cuh",
    "experts.cuh",
    "few_experts.cuh",
    "few_routes.cuh",
    "floats.cuh",
    "formats.cuh",
    "functions.cuh",
    "gemm.cuh",
    "mail.cuh",
    "matvec.cuh",
    "matvec_input.cuh",
    "matvec_stream.cuh",
    "packed.cuh",
    "prelude.cuh",
    "range.cuh",
    "ring.cuh",
    "route.cuh",
    "runs.cuh",
    "row.cuh",
    "row_packed.cuh",
    "row_terms.cuh",
    "row_units.cuh",
    "select.cuh",
    "shortlist.cuh",
    "sparse.cuh",
    "step.cuh",
    "tile.cuh",
    "types.cuh",
];

/// One kernel. Its text starts after the prelude, includes the other headers that it needs by name, and defines the
/// entry point:
///
/// ```text
/// #include "step.cuh"
/// KERNEL(128) positions(const Token* tokens, int* out) { out[threadIdx.x] = tokens[threadIdx.x].position; }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    /// The name of the entry point. Different kernels may share one.
    pub name: String,
    /// CUDA C++20, as far as the prelude covers it.
    pub text: String,
}

impl Source {
    /// A kernel whose entry point in `text` is `name`.
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Source {
        Source { name: name.into(), text: text.into() }
    }

    /// The whole text for a compiler. As it holds just the headers in use, it is also what the cache is keyed on.
    pub(crate) fn expand(&self, vendor_header: &str, capabilities: &Capabilities) -> String {
        let (mut out, mut seen) = (capabilities.macros(), Vec::new());
        splice("start", &format!("#include \"{vendor_header}\"\n#include \"prelude.cuh\""), &mut seen, &mut out);
        splice(&self.name, &self.text, &mut seen, &mut out);
        out
    }
}

/// Appends `text`, with each header in place of the first line that includes it.
fn splice(file: &str, text: &str, seen: &mut Vec<&'static str>, out: &mut String) {
    _ = writeln!(out, "#line 1 \"{file}\"");
    for (index, line) in text.lines().enumerate() {
        let included = line.trim_start().strip_prefix("#include \"").and_then(|rest| rest.split('"').next());
        let mut headers = HEADERS.iter().copied().chain([("tables.cuh", formats::TABLES.as_str())]);
        match headers.find(|(name, _)| Some(*name) == included) {
            Some((name, header)) if !seen.contains(&name) => {
                seen.push(name);
                splice(name, header, seen, out);
                _ = write!(out, "#line {} \"{file}\"", index + 2);
            }
            None if line != "#pragma once" => out.push_str(line),
            _ => {}
        }
        out.push('\n');
    }
}
