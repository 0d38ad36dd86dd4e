//! The decoders against the reference.

use hearth_quant::{Format, random};

use crate::check::{Case, poisoned};
use crate::{Launch, Source, Stream};

const VALUES: usize = 32 * 64;

const DECODE: &str = r#"#include "formats.cuh"
template <class W> DEVICE void decode(const u8* blocks, float* out) {
    if constexpr (W::IS_FLOAT) {
        for (int i = 4 * threadIdx.x; i < 4 * threadIdx.x + 4; i++) ((Eight*)out)[i] = W::decode(blocks, i);
    } else {
        const Group group = W::decode(blocks, threadIdx.x);
        UNROLL for (int i = 0; i < 32; i++) {
            const int half = W::HAS_HALVES ? i / 16 : 0, q = (i8)(group.q[i / 4] >> i % 4 * 8);
            out[32 * threadIdx.x + i] = group.scale[half] * q - (W::HAS_MIN ? group.min[half] : 0.f);
        }
    }
}
"#;

pub(crate) fn cases() -> Vec<Case> {
    let arms =
        Format::ALL.iter().map(|&format| format!("if (id == {}) decode<{format:?}>(blocks, out);\n", format as u32));
    let text =
        format!("{DECODE}KERNEL(64) formats(int id, const u8* blocks, float* out) {{ {} }}", String::from_iter(arms));
    let case = |&format: &Format| {
        let sources = [Source::new("formats", &text)];
        Case::new(format!("decoding {format:?}"), sources.clone(), move |stream: &Stream| {
            let (matrix, mut want) = (random::matrix(format, 1, VALUES, 1), vec![0.0; VALUES]);
            format.decode(&matrix.data, &mut want);
            let (blocks, out) = (stream.device().buffer_of(&matrix.data)?, poisoned(stream, 4 * VALUES)?);
            let kernel = &stream.device().compile(&sources)?[0];
            stream.launch(kernel, Launch::new([1; 3], VALUES / 32), &[&(format as i32), &blocks, &out])?;
            Ok((stream.read_vec(out.address(), VALUES)?, want))
        })
    };
    Format::ALL.iter().map(case).collect()
}
