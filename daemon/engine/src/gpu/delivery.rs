//! The start of a step: tells the card what to do, through mapped memory.

use hearth_gpu::mail::Orders;
use hearth_gpu::{Device, HostBuffer, Kernels, Launch, Source, Token};
use hearth_quant::Format;

use super::frame::{Bases, Frame};
use crate::plan::Cost;
use crate::runner::{Error, Result};
use crate::state::{PAGE, Part};

/// Room for a step's orders, parts, tokens and page tables.
pub const DESCRIPTION_BYTES: usize = 1 << 20;
/// The most RAM that is pinned for incoming rows.
const ROWS_BYTES: usize = 48 << 20;
const THREADS: usize = 128;

pub struct Delivery {
    kernels: Kernels,
    /// Where the description goes on the card.
    description: u64,
    /// A `Delivery` of `edges.cuh`, as it is being written and where the card reads it.
    words: Vec<u64>,
    message: HostBuffer,
    /// The incoming rows, and the bytes from one to the next.
    rows: HostBuffer,
    row_bytes: usize,
}

impl Delivery {
    pub fn new(
        device: &Device,
        description: u64,
        (format, width): (Format, usize),
        most_tokens: usize,
        patches: usize,
    ) -> Result<Delivery> {
        let text = format!(
            "#include \"edges.cuh\"
KERNEL({THREADS}) begin(const Delivery* from, u64* to, const u8* rows, float* out, int tokens) {{
    if (blockIdx.x < tokens) unpack_row<{format:?}, {width}>(rows, out, blockIdx.x);
    else deliver(from, to, blockIdx.x - tokens, gridDim.x - tokens);\n}}"
        );
        let kernels = Kernels::new([Source::new("begin", text)]);
        let row_bytes = format.bytes(width).next_multiple_of(16);
        Ok(Delivery {
            kernels,
            description,
            words: vec![],
            message: device.alloc_host(16 + DESCRIPTION_BYTES + 16 * patches)?,
            rows: device.alloc_host((row_bytes * most_tokens).min(ROWS_BYTES))?,
            row_bytes,
        })
    }

    pub fn sources(&self) -> &[Source] {
        &self.kernels.sources
    }

    pub fn most_tokens(&self) -> usize {
        self.rows.bytes() / self.row_bytes
    }

    /// Takes each token's incoming row. The card must be idle.
    pub fn set_rows<'a>(&mut self, pool: &hearth_cpu::Pool, tokens: usize, row: &(dyn Fn(usize) -> &'a [u8] + Sync)) {
        // SAFETY: no kernel is running.
        let rows = unsafe { &mut *self.rows.host() };
        pool.rows(&mut rows[..tokens * self.row_bytes], self.row_bytes, &|token, to| {
            to[..row(token).len()].copy_from_slice(row(token))
        });
    }

    /// Describes a step, and sets the addresses of that description in `bases`. The card must be idle.
    pub fn describe(
        &mut self,
        orders: Orders,
        parts: &[Part],
        patches: impl FnOnce() -> Result<Vec<[u64; 2]>>,
        bases: &mut Bases,
    ) -> Result<()> {
        let tokens: usize = parts.iter().map(|part| part.tokens.len()).sum();
        let pages = |part: &Part| (part.start + part.tokens.len()).div_ceil(PAGE).min(part.pages.len());
        bases.longest = parts.iter().map(|part| part.start + part.tokens.len()).max().unwrap_or(0);
        bases.orders = self.description;
        bases.parts = bases.orders + size_of::<Orders>() as u64;
        bases.tokens = bases.parts + (size_of::<hearth_gpu::Part>() * parts.len()) as u64;
        let mut table = bases.tokens + (size_of::<Token>() * tokens) as u64;

        let words = &mut self.words;
        words.clear();
        words.extend([0, 0].into_iter().chain(bytemuck::cast::<_, [u64; 4]>(orders)));
        let mut first_row = 0;
        for part in parts {
            let (len, start) = (part.tokens.len() as i32, part.start as i32);
            let described = hearth_gpu::Part {
                first_row,
                len,
                start,
                tentative: part.tentative.into(),
                again: 0,
                block: part.block.address(),
                pages: table,
            };
            words.extend(bytemuck::cast::<_, [u64; 4]>(described));
            (first_row, table) = (first_row + len, table + 8 * pages(part) as u64);
        }
        for (index, part) in (0..).zip(parts) {
            let positions = (part.start as i32..).take(part.tokens.len());
            words.extend(positions.map(|position| bytemuck::cast::<_, u64>(Token { part: index, position })));
        }
        words.extend(parts.iter().flat_map(|part| &part.pages[..pages(part)]).map(|page| page.address()));
        if 8 * words.len() > DESCRIPTION_BYTES {
            return Err(Error::Full);
        }
        let patches = patches()?;
        (words[0], words[1]) = (words.len() as u64 - 2, patches.len() as u64);
        words.extend(patches.as_flattened());
        self.post();
        Ok(())
    }

    /// Describes the last step again, with only the tokens of `kept` in its tentative parts and none in its others.
    /// Returns its numbers of tokens and of parts. The card must be idle.
    pub fn describe_kept(&mut self, kept: &[Part], bases: &Bases) -> (usize, usize) {
        let word = |address: u64| 2 + (address - self.description) as usize / 8;
        let (from, to, mut kept, mut tokens) = (word(bases.parts), word(bases.tokens), kept.iter(), 0);
        let parts: &mut [hearth_gpu::Part] = bytemuck::cast_slice_mut(&mut self.words[from..to]);
        for part in &mut *parts {
            tokens += part.len as usize;
            part.again = std::mem::take(&mut part.tentative);
            let own = (part.again != 0).then(|| kept.next()).flatten();
            part.len = own.map_or(0, |own| own.tokens.len() as i32);
        }
        let counts = (tokens, parts.len());
        // The patches are not to be made twice.
        self.words[1] = 0;
        self.post();
        counts
    }

    fn post(&mut self) {
        // SAFETY: no kernel is running.
        let message = unsafe { &mut *self.message.host() };
        message[..8 * self.words.len()].copy_from_slice(bytemuck::cast_slice(&self.words));
    }

    /// Queues the step's first kernel. It never lets the next one start early, so all may read the description at once.
    pub fn begin(&self, frame: &Frame, rows: u64) -> Result<()> {
        let launch = Launch::new([frame.tokens + 8, 1, 1], THREADS);
        let (from, tokens) = (self.message.address(), frame.tokens as i32);
        self.kernels.launch(
            frame.stream,
            0,
            launch,
            &[&from, &self.description, &self.rows.address(), &rows, &tokens],
        )?;
        frame.stamp(Cost::default())
    }
}
