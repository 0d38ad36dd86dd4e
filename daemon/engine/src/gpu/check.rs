//! Checks the generated kernels: small plans of every format run on the card and on the CPU's plain kernels.

use std::sync::Arc;

use hearth_cpu::{Level, Pool};
use hearth_gpu::Device;
use hearth_plugin::{Pairing, Sinkhorn};
use hearth_quant::{Check, Format, Function, Kv, Matrix, Mixing, random};

use super::frame::{Bases, Frame};
use super::lower::{Lowering, Mode};
use super::lower_head::Outlet;
use super::{Card, Model, Placed};
use crate::cpu::Segment;
use crate::machine::{GpuOptions, MachineOptions};
use crate::plan::{
    Attention, Binary, End, Experts, Expr, Lookup, Plan, Pool as Pooling, Role, Sparse, Step, Term, View,
};
use crate::runner::Result;
use crate::state::{Kind, Part, Region};

const WIDTH: usize = 512;
const VOCABULARY: usize = 301;

/// A format, the body to run in it, and that body's name.
type Case = (Format, fn(Format) -> Plan, &'static str);

/// Experts in each format for a few tokens, with some of them missing. With Q8_0, a pass and the other steps too.
pub fn check(device: &Device, formats: &[Format]) -> Vec<Check> {
    let mut checks = check_cases(device, cases(formats));
    checks.push(judge("shortlist", shortlist(device)));
    checks
}

pub(super) fn cases(formats: &[Format]) -> Vec<Case> {
    let mut cases: Vec<Case> =
        formats.iter().map(|&format| (format, experts as fn(Format) -> Plan, "experts")).collect();
    cases.push((Format::Q8_0, |_| attention(Kv::F16), "attention"));
    cases.push((Format::Q8_0, |_| attention(Kv::Q8), "attention in 8 bits"));
    cases.push((Format::Q8_0, blocks, "streams and blocks"));
    cases.push((Format::Q8_0, |_| large_experts(), "experts beyond the range of f16"));
    cases.push((Format::Q8_0, |_| long_floats(), "long rows of floats"));
    cases
}

/// The cases that nearly every model depends on.
pub fn quick(device: &Device) -> Vec<Check> {
    check_cases(device, vec![(Format::Q8_0, experts, "experts"), (Format::Q8_0, |_| attention(Kv::F16), "attention")])
}

fn check_cases(device: &Device, cases: Vec<Case>) -> Vec<Check> {
    let gpu = GpuOptions { resident_percent: Some(75), fixed_placement: true, ..GpuOptions::default() };
    let run = || -> Result<Vec<Check>> {
        let card = Arc::new(Card::new(device, &MachineOptions { gpu, ..MachineOptions::default() })?);
        let place = |&(format, body, _): &Case| Placed::of(&card, [body(format), head(format)], None, format);
        let placed = cases.iter().map(place).collect::<Result<Vec<_>>>()?;
        let few = placed.iter().flat_map(|placed| placed.few.as_flattened()).flat_map(|program| &program.sources);
        let passes = placed.iter().zip(&cases).filter(|(_, case)| case.0 == Format::Q8_0);
        device.compile(&Vec::from_iter(few.chain(passes.flat_map(|(placed, _)| &placed.pass.sources)).cloned()))?;

        let check = |((format, body, name), placed): (Case, _)| {
            let name = format!("fused {name}, {}", format.name());
            judge(&name, compare(&card, placed, [body(format), head(format)], format))
        };
        Ok(cases.into_iter().zip(placed).map(check).collect())
    };
    run().unwrap_or_else(|error| vec![Check::failed("fused kernels", error)])
}

fn judge(name: &str, outcome: Result<[Vec<f32>; 2]>) -> Check {
    outcome.map_or_else(|error| Check::failed(name, error), |[got, want]| Check::compare(name, &got, &want))
}

/// The 32 largest logits of a head with two or three tokens in a class, as its shortlist has them and as they are.
fn shortlist(device: &Device) -> Result<[Vec<f32>; 2]> {
    let (rows, x, stream) = (9001, random::values(WIDTH, 8), device.stream()?);
    let (head, mut lowering) = (head_of(Format::Q6_K, rows), Lowering::new(device, &[]));
    let (program, input) = (lowering.program(&head, Mode::Shortlist)?, lowering.dense.place_vector(&x.clone().into()));
    let (dense, outlet) = (device.alloc(lowering.dense.bytes)?, Outlet::new(device, rows)?);
    for (offset, bytes) in &lowering.dense.contents {
        stream.write(dense.address() + *offset as u64, bytes)?;
    }
    let bases = Bases { dense: dense.address(), outlet: outlet.address(), ..Bases::default() };
    let frame = Frame { stream: &stream, bases, buffers: &[], tokens: 1, parts: 0, stamps: None };
    let frame = Frame { buffers: &[frame.get(input)], ..frame };
    program.once.iter().try_for_each(|queue| queue(&frame))?;
    program.tasks.iter().try_for_each(|(task, _)| task.queue(&frame))?;
    stream.sync()?;

    let (list, pool) = (outlet.shortlist(), Arc::new(Pool::with_level(1, Level::available()[0])));
    let mut all = Vec::from_iter(Segment::new(head, pool).run(&mut [], &x).iter().copied().zip(0..));
    all.sort_by(|a, b| b.0.total_cmp(&a.0));
    let listed =
        |token| list.tokens.into_iter().flatten().position(|&own| own == token).map_or(0.0, |at| list.logits[at]);
    Ok(<(Vec<_>, Vec<_>)>::from_iter(all[..32].iter().map(|&(logit, token)| (listed(token), logit))).into())
}

/// The logits of some steps of one sequence, from the card and from the CPU.
fn compare(card: &Arc<Card>, placed: Placed, plans: [Plan; 2], format: Format) -> Result<[Vec<f32>; 2]> {
    let pool = Arc::new(Pool::with_level(1, Level::available()[0]));
    let mut model = Model::load(card, &pool, None, placed, VOCABULARY, &mut 64)?;
    let [mut body, mut head] = plans.map(|plan| Segment::new(plan, pool.clone()));
    let pages = [Arc::new(Region::new(body.page_bytes(), Some(model.alloc(Kind::Page)?))?)];
    let mut block = Region::new(body.block_bytes(), Some(model.alloc(Kind::Block)?))?;
    let (table, mut start, mut results) = (random::matrix(format, 32, WIDTH, 1), 0, [vec![], vec![]]);
    for &len in if format == Format::Q8_0 { &[1, 3, 20, 6][..] } else { &[1, 3] } {
        let mut parts =
            [Part { tokens: &vec![0; len], start, pages: &pages, block: &mut block, outputs: len, tentative: false }];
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

pub(super) fn experts(format: Format) -> Plan {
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

/// Inputs reach 100,000 and hidden values millions, in a format whose products need the sums of their inputs.
fn large_experts() -> Plan {
    let mut plan = experts(Format::Q4_K);
    if let Step::Experts(Experts { x: Expr { term: Term::RmsNorm { weight, .. }, .. }, .. }) = &mut plan.steps[0] {
        *weight = Some((0..WIDTH).map(|column| if column == 0 { 1e5 } else { 1e3 }).collect());
    }
    plan
}

/// A few rows with an input that is too long for the shared memory of an RTX 20.
fn long_floats() -> Plan {
    let (rows, long) = (8, 32 * WIDTH);
    let of = |width, term| Box::new(Expr { width, term });
    let repeated = of(long, Term::Repeat { x: input(), count: 32, len: WIDTH });
    let x = *of(
        long,
        Term::RmsNorm { x: repeated, size: long, epsilon: 1e-6, weight: Some(random::values(long, 2).into()) },
    );
    let products = vec![(random::matrix(Format::F32, rows, long, 3), End { value: *of(rows, Term::Result), out: 1 })];
    let value = row(Term::Binary { a: input(), b: of(rows, Term::Load { buffer: 1, start: 0 }), op: Binary::Mul });
    let steps = vec![Step::Products { x, products }, Step::Store { value, out: 2 }];
    Plan { steps, widths: vec![WIDTH, rows, WIDTH], input: 0, output: 2 }
}

fn attention(kv: Kv) -> Plan {
    let turned = |pairing| {
        let (x, frequencies) = (Box::new(normed(64)), random::values(16, 6).into());
        row(Term::Rope { x, head_size: 64, pairing, frequencies, amplitude: 1.25, lag: 3 })
    };
    let (q, k, v) = (turned(Pairing::Halves), turned(Pairing::Neighbours), *input());
    plan(
        Step::Attention(Attention {
            q,
            k,
            v,
            head_size: 64,
            scale: 0.25,
            window: None,
            sinks: None,
            kv,
            role: Role::Whole,
            out: 1,
        }),
        WIDTH,
    )
}

/// Mixes four streams, multiplies them by groups, pools them, attends to that, and scales it by a looked-up row.
fn blocks(format: Format) -> Plan {
    let of = |width, term| Box::new(Expr { width, term });
    let load = |buffer, width| of(width, Term::Load { buffer, start: 0 });
    let with = Sinkhorn { size: 4, iterations: 20, epsilon: 1e-6 };
    let square = of(16, Term::Sinkhorn { x: of(16, Term::Sum { x: input(), count: 32, len: 1 }), with });
    let repeated = of(4 * WIDTH, Term::Repeat { x: Box::new(normed(WIDTH)), count: 4, len: WIDTH / 4 });
    let weighed = of(4 * WIDTH, Term::Binary { a: repeated, b: square, op: Binary::Mul });
    let clamped = Term::Clamp { x: of(WIDTH, Term::Result), low: -9.0, high: 7.0 };
    let (x, scores) = (View { buffer: 1, start: 0, width: 256 }, Some(View { buffer: 0, start: 8, width: 256 }));
    let listed = Matrix { format: Format::F32, cols: 1, rows: 1, data: 3_f32.to_le_bytes().to_vec().into() };
    let factors = of(4, Term::Offset { x: load(5, 4), amount: 0.5 });
    let steps = vec![
        Step::Store { value: row(Term::Sum { x: weighed, count: 4, len: WIDTH }), out: 1 },
        Step::Products {
            x: *load(1, WIDTH),
            products: vec![(random::matrix(format, WIDTH, WIDTH / 2, 3), End { value: row(clamped), out: 2 })],
        },
        Step::Pool(Pooling { x, scores, bias: Some(random::values(1024, 4).into()), span: 4, blocks: 2, out: 3 }),
        Step::Sparse(Sparse {
            role: Role::Whole,
            q: *load(2, WIDTH),
            k: *load(1, 128),
            v: None,
            pooled: Some(*load(3, 128)),
            chosen: None,
            head_size: 128,
            scale: 0.05,
            window: Some(5),
            sinks: None,
            span: 4,
            out: 4,
        }),
        Step::Lookup { lookup: Lookup::Tally(listed, 4), out: 5 },
        Step::Store { value: row(Term::Binary { a: load(4, WIDTH), b: factors, op: Binary::Mul }), out: 6 },
    ];
    Plan { steps, widths: vec![WIDTH, WIDTH, WIDTH, 128, WIDTH, 4, WIDTH], input: 0, output: 6 }
}

pub(super) fn head(format: Format) -> Plan {
    head_of(format, VOCABULARY)
}

fn head_of(format: Format, rows: usize) -> Plan {
    let end = End { value: Expr { width: rows, term: Term::Result }, out: 1 };
    plan(Step::Products { x: normed(WIDTH), products: vec![(random::matrix(format, rows, WIDTH, 7), end)] }, rows)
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
        for (arch, capabilities) in Capabilities::NVIDIA {
            let device = Device::emulated(Emulation { capabilities, ..Emulation::default() }, &options);
            let card = Card::new(&device, &MachineOptions::default()).unwrap();
            for (body, format) in [
                (experts(Format::Q4_K), Format::Q6_K),
                (attention(Kv::F16), Format::F16),
                (attention(Kv::Q8), Format::F16),
                (blocks(Format::Q8_0), Format::Q8_0),
                (long_floats(), Format::Q8_0),
            ] {
                let placed = Placed::of(&card, [body, head(format)], None, format).unwrap();
                for source in placed.few[1].iter().flat_map(|program| &program.sources) {
                    let (_, takes) =
                        nvrtc.compile(source, arch, &capabilities).unwrap_or_else(|error| panic!("{error}"));
                    assert_eq!(takes.stack, 0, "{} spills on sm_{arch}", source.name);
                }
            }
        }
    }
}
