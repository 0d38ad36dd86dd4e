//! Checks the generated kernels: small plans of every format run on the card and on the CPU's plain kernels.

use std::sync::Arc;

use hearth_cpu::{Level, Pool};
use hearth_gpu::Device;
use hearth_plugin::Pairing;
use hearth_quant::{Check, Format, Function, Matrix, Mixing, random};

use super::{Card, Model, Placed};
use crate::cpu::Segment;
use crate::machine::{GpuOptions, MachineOptions};
use crate::plan::{Attention, Binary, End, Experts, Expr, Plan, Step, Term, View};
use crate::runner::Result;
use crate::state::{Kind, Part, Region};

const WIDTH: usize = 512;
const VOCABULARY: usize = 301;

/// Experts in each format for a few tokens, with some of them missing. With Q8_0, a pass and attention too.
pub fn check(device: &Device, formats: &[Format]) -> Vec<Check> {
    let gpu = GpuOptions { resident_percent: Some(75), fixed_placement: true, ..GpuOptions::default() };
    let run = || -> Result<Vec<Check>> {
        let card = Arc::new(Card::new(device, &MachineOptions { gpu, ..MachineOptions::default() })?);
        let mut cases: Vec<_> =
            formats.iter().map(|&format| (format, experts as fn(Format) -> Plan, "experts")).collect();
        cases.push((Format::Q8_0, attention, "attention"));
        let place = |&(format, body, _): &(Format, fn(Format) -> Plan, _)| {
            Placed::of(&card, [body(format), head(format)], format)
        };
        let placed = cases.iter().map(place).collect::<Result<Vec<_>>>()?;
        let few = placed.iter().flat_map(|placed| placed.few.as_flattened()).flat_map(|program| &program.sources);
        device.compile(&Vec::from_iter(few.cloned()))?;

        let check = |((format, body, name), placed): ((Format, fn(Format) -> Plan, &str), _)| {
            let name = format!("fused {name}, {}", format.name());
            compare(&card, placed, [body(format), head(format)], format)
                .map_or_else(|error| Check::failed(&name, error), |[got, want]| Check::compare(&name, &got, &want))
        };
        Ok(cases.into_iter().zip(placed).map(check).collect())
    };
    run().unwrap_or_else(|error| vec![Check::failed("fused kernels", error)])
}

/// The logits of some steps of one sequence, from the card and from the CPU.
fn compare(card: &Arc<Card>, placed: Placed, plans: [Plan; 2], format: Format) -> Result<[Vec<f32>; 2]> {
    let pool = Arc::new(Pool::with_level(1, Level::available()[0]));
    let mut model = Model::load(card, &pool, &[], placed, VOCABULARY, &mut 64)?;
    let [mut body, mut head] = plans.map(|plan| Segment::new(plan, pool.clone()));
    let pages = [Arc::new(Region::new(body.page_bytes(), Some(model.alloc(Kind::Page)?))?)];
    let mut block = Region::new(body.block_bytes(), Some(model.alloc(Kind::Block)?))?;
    let (table, mut start, mut results) = (random::matrix(format, 32, WIDTH, 1), 0, [vec![], vec![]]);
    for &len in if format == Format::Q8_0 { &[1, 3, 20, 6][..] } else { &[1, 3] } {
        let mut parts = [Part { tokens: &vec![0; len], start, pages: &pages, block: &mut block, outputs: len }];
        results[0].extend(model.run(&parts, &|index| table.row(start + index))?.values);
        let mut rows = vec![0.0; len * WIDTH];
        format.decode(&table.data[start * table.row_bytes()..][..len * table.row_bytes()], &mut rows);
        results[1].extend(head.run(&mut [], body.run(&mut parts, &rows)));
        start += len;
    }
    Ok(results)
}

fn row(term: Term) -> Expr {
    Expr { width: WIDTH, term }
}

fn input() -> Box<Expr> {
    Box::new(row(Term::Load { buffer: 0, start: 0 }))
}

fn normed(size: usize) -> Expr {
    row(Term::RmsNorm { x: input(), size, epsilon: 1e-6, weight: Some(random::values(size, 2).into()) })
}

fn plan(step: Step, width: usize) -> Plan {
    Plan { steps: vec![step], widths: vec![WIDTH, width], input: 0, output: 1 }
}

fn experts(format: Format) -> Plan {
    let (count, hidden, rank) = (8, 256, View { buffer: 0, start: 0, width: 8 });
    let [gate, up] = [3, 4].map(|seed| random::stack(format, count, hidden, WIDTH, seed));
    let down = random::stack(format, count, WIDTH, hidden, 5);
    let end = End { value: row(Term::Binary { a: Box::new(row(Term::Result)), b: input(), op: Binary::Add }), out: 1 };
    let (used, mixing) = (3, Mixing::Softmax);
    let biased = |(stack, seed)| random::biased(stack, seed);
    let (activation, [gate, up, down]) = match format {
        Format::Q8_0 | Format::MXFP4 => (random::LIMITED, [(gate, 6), (up, 7), (down, 8)].map(biased)),
        _ => (Function::Silu.into(), [gate, up, down]),
    };
    plan(
        Step::Experts(Experts {
            x: normed(WIDTH),
            rank,
            weights: rank,
            used,
            mixing,
            scales: None,
            activation,
            gate,
            up,
            down,
            paged: false,
            end,
        }),
        WIDTH,
    )
}

fn attention(_: Format) -> Plan {
    let turned = |pairing| {
        let (x, frequencies) = (Box::new(normed(64)), random::values(16, 6).into());
        row(Term::Rope { x, head_size: 64, pairing, frequencies, amplitude: 1.25 })
    };
    let (q, k, v) = (turned(Pairing::Halves), turned(Pairing::Neighbours), *input());
    plan(Step::Attention(Attention { q, k, v, head_size: 64, scale: 0.25, window: None, sinks: None, out: 1 }), WIDTH)
}

fn head(format: Format) -> Plan {
    let matrix: Matrix = random::matrix(format, VOCABULARY, WIDTH, 7);
    let end = End { value: Expr { width: VOCABULARY, term: Term::Result }, out: 1 };
    plan(Step::Products { x: normed(WIDTH), products: vec![(matrix, end)] }, VOCABULARY)
}

#[cfg(test)]
mod tests {
    use hearth_gpu::{Capabilities, Emulation, Nvrtc, Options};

    use super::*;

    #[test]
    #[ignore = "needs NVRTC"]
    fn generated_kernels_compile_for_every_card() {
        let folder = tempfile::tempdir().unwrap();
        let options = Options { cache_dir: folder.path().into(), nvrtc: None };
        let nvrtc = Nvrtc::find(&options).unwrap();
        let cards = [
            (75, Capabilities::TURING),
            (86, Capabilities::AMPERE),
            (90, Capabilities::HOPPER),
            (120, Capabilities::BLACKWELL),
        ];
        for (arch, capabilities) in cards {
            let device = Device::emulated(Emulation { capabilities, ..Emulation::default() }, &options);
            let card = Card::new(&device, &MachineOptions::default()).unwrap();
            for (body, format) in [(experts(Format::Q4_K), Format::Q6_K), (attention(Format::F16), Format::F16)] {
                let placed = Placed::of(&card, [body, head(format)], format).unwrap();
                for source in placed.few[1].iter().flat_map(|program| &program.sources) {
                    let (_, takes) =
                        nvrtc.compile(source, arch, &capabilities).unwrap_or_else(|error| panic!("{error}"));
                    assert_eq!(takes.stack, 0, "{} spills on sm_{arch}", source.name);
                }
            }
        }
    }
}
