//! Each architecture against transformers, on each set-up and however the tokens are cut into steps.

mod drafted;
mod large;
mod layouts;
mod limits;
mod packed;
mod served;

use std::iter::repeat_n;
use std::sync::Arc;

use hearth_engine::state::{Kind, PAGE, Part, Region};
use hearth_engine::{GpuOptions, Machine, MachineOptions, Runner, RunnerOptions};
use hearth_gpu::{Device, Emulation, Options};
use hearth_models::Model;
use hearth_quant::Format;
use hearth_reference::{Expected, NAMES};

/// Limits in nats on a position's largest error among its best tokens: for the median position, and for the worst.
/// Keys and values are rounded to f16; llama.cpp, which does the same, reaches 5e-3 and 2e-2 on such models.
const TOLERANCE: (f32, f32) = (7e-3, 3e-2);
/// A card's matrix units also round the input of every product to f16.
const TOLERANCE_OF_PASSES: (f32, f32) = (1.5e-2, 8e-2);

/// A test for each set-up.
macro_rules! set_ups {
    ($($(#[$attribute:meta])* $name:ident: $machine:expr, $names:expr;)*) => {$(
        #[test]
        $(#[$attribute])*
        fn $name() {
            check(&$machine, &$names);
        }
    )*};
}

set_ups! {
    cpu_with_one_thread: cpu(1), NAMES;
    cpu_with_three_threads: cpu(3), NAMES;
    emulated_with_some_experts: emulated(resident(40)), ["qwen35moe"];
    #[ignore = "slow"]
    emulated_with_windows: emulated(resident(50)), ["gemma4", "gemma4-small", "gpt-oss"];
    #[ignore = "slow"]
    emulated_with_sparse_attention: emulated(resident(50)), ["qwen4exp", "glm5-next", "deepseek4"];
    #[ignore = "slow"]
    emulated_with_all_experts: emulated(resident(100)), NAMES;
    #[ignore = "slow"]
    emulated_with_no_experts_and_events: emulated(GpuOptions { host_driven: true, ..resident(0) }), ["qwen3moe"];
    #[ignore = "slow"]
    emulated_with_unified_memory: emulated(GpuOptions { unified_memory: true, ..resident(50) }), ["qwen3moe"];
    #[ignore = "slow"]
    emulated_as_fixed_turing: emulated(GpuOptions { architecture: Some(75), fixed_placement: true, pin_mib: Some(0), ..resident(50) }), ["granitemoe"];
    #[ignore = "needs a card"]
    card_with_all_experts: card(resident(100)), NAMES;
    #[ignore = "needs a card"]
    card_with_some_experts: card(resident(50)), NAMES;
    #[ignore = "needs a card"]
    card_with_no_experts: card(resident(0)), NAMES;
    #[ignore = "needs a card"]
    card_driven_by_events: card(GpuOptions { host_driven: true, pin_mib: Some(0), ..resident(50) }), NAMES;
    #[ignore = "needs a card"]
    card_with_unified_memory: card(GpuOptions { unified_memory: true, ..resident(50) }), ["qwen35moe", "gemma4"];
    #[ignore = "needs a card"]
    card_as_ampere: card(GpuOptions { architecture: Some(86), ..resident(50) }), ["qwen35moe", "gemma4"];
    #[ignore = "needs a card"]
    card_as_turing: card(GpuOptions { architecture: Some(75), ..resident(50) }), ["qwen35moe", "gemma4"];
}

#[test]
#[ignore = "slow"]
fn fused_kernels_match_the_cpu_in_every_format() {
    let checks = hearth_engine::check_fused(&emulator(), Format::ALL);
    let failed: Vec<_> = checks.iter().filter(|check| !check.passed()).map(ToString::to_string).collect();
    assert!(checks.len() > Format::ALL.len() && failed.is_empty(), "{failed:#?}");
}

/// AMD's branches of the generated kernels give the CPU's results.
fn check_amd(arch: &str, formats: &[Format], names: &[&str]) {
    let device =
        Device::emulated(Emulation::amd(arch), &Options { cache_dir: env!("CARGO_TARGET_TMPDIR").into(), nvrtc: None });
    let checks = hearth_engine::check_fused(&device, formats);
    let failed = Vec::from_iter(checks.iter().filter(|check| !check.passed()).map(ToString::to_string));
    assert!(checks.len() > formats.len() && failed.is_empty(), "{failed:#?}");
    let options = MachineOptions { threads: Some(1), gpu: resident(40), ..MachineOptions::default() };
    check(&(Machine::with_device(&options, &device).unwrap(), true), names);
}

#[test]
#[ignore = "slow"]
fn fused_kernels_are_right_on_emulated_rdna2() {
    check_amd("gfx1030", &[Format::Q8_0, Format::Q4_K], &[]);
}

#[test]
#[ignore = "slow"]
fn every_format_and_a_model_are_right_on_rdna3() {
    check_amd("gfx1100", Format::ALL, &["qwen35moe"]);
}

/// A machine, and whether it has a card.
type SetUp = (Machine, bool);

fn cpu(threads: usize) -> SetUp {
    let options = MachineOptions { threads: Some(threads), vram_mib: Some(0), ..MachineOptions::default() };
    (Machine::new(&options).unwrap(), false)
}

/// Shows why a card or a draft block is passed over.
struct Warnings;

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        eprintln!("{}", record.args());
    }

    fn flush(&self) {}
}

fn emulator() -> Device {
    _ = log::set_logger(&Warnings).map(|()| log::set_max_level(log::LevelFilter::Warn));
    Device::emulated(Emulation::default(), &Options { cache_dir: env!("CARGO_TARGET_TMPDIR").into(), nvrtc: None })
}

fn emulated(gpu: GpuOptions) -> SetUp {
    let options = MachineOptions { threads: Some(1), gpu, ..MachineOptions::default() };
    (Machine::with_device(&options, &emulator()).unwrap(), true)
}

fn card(gpu: GpuOptions) -> SetUp {
    let options = MachineOptions { cache_dir: env!("CARGO_TARGET_TMPDIR").into(), gpu, ..MachineOptions::default() };
    (Machine::new(&options).unwrap(), true)
}

fn resident(percent: u8) -> GpuOptions {
    GpuOptions { resident_percent: Some(percent), ..GpuOptions::default() }
}

/// The ways to feed `len` tokens. Each has some sequences, and for each its tokens in each step.
fn schedules(len: usize) -> [(&'static str, Vec<Vec<usize>>); 4] {
    // The 13 tokens cross the end of the first page in a reading pass, and the 5 on the writing path.
    let uneven = vec![1, 70, 2, 8, 9, 33, 3, PAGE - 131, 13, 7];
    let small = vec![PAGE - 9, 4, 3, 5, 2, 1, 3];
    let late = [vec![0, 0, 40], vec![1; 12]].concat();
    let finish = |steps: &[usize]| [steps, &[len - steps.iter().sum::<usize>()]].concat();
    [
        ("at once", vec![vec![len]]),
        ("in uneven pieces", vec![finish(&uneven)]),
        ("token by token", vec![repeat_n(1, len).collect()]),
        ("batched", vec![finish(&small), finish(&late), finish(&[17, 1, 2, 1, 2, 100, 4, 1, 1, 3])]),
    ]
}

fn check(set_up: &SetUp, names: &[&str]) {
    names
        .iter()
        .for_each(|name| check_model(set_up, &hearth_reference::model(name), &hearth_reference::expected(name)));
}

fn check_model((machine, has_card): &SetUp, model: &Model, expected: &Expected) {
    let name = &model.name;
    let mut runner = Runner::load(machine, &model.gguf, &model.graph, &RunnerOptions::default()).unwrap();
    assert_eq!(runner.on_card(), *has_card, "{name} is not where the set-up wants it");
    let tokens = [&expected.prompt[..], &expected.greedy[..expected.greedy.len() - 1]].concat();
    for (way, steps) in schedules(tokens.len()) {
        let mut sequences: Vec<_> = steps.iter().map(|steps| Sequence::new(&mut runner, &tokens, steps)).collect();
        if sequences.len() > 1 {
            // Other tokens in the same steps, so that one sequence's state cannot pass for another's.
            let reversed: Vec<_> = tokens.iter().rev().copied().collect();
            sequences.insert(0, Sequence::new(&mut runner, &reversed, &[5, 1, 1, 1, 2, 30, 1, 1, 1, 1]));
        }
        while step(&mut runner, &mut sequences) {}
        for (index, sequence) in sequences.iter().enumerate().filter(|(_, sequence)| sequence.tokens == tokens) {
            let tolerance = if *has_card && way != "token by token" { TOLERANCE_OF_PASSES } else { TOLERANCE };
            judge(&format!("{name}, {way}, sequence {index}"), &sequence.logits, expected, tolerance);
        }
    }
    println!("{:?}", runner.status());
}

struct Sequence {
    tokens: Vec<u32>,
    /// Tokens in each step that is still to come, the last first.
    steps: Vec<usize>,
    pages: Vec<Arc<Region>>,
    block: Region,
    /// A row for each token that has been read.
    logits: Vec<Vec<f32>>,
}

impl Sequence {
    fn new(runner: &mut Runner, tokens: &[u32], steps: &[usize]) -> Sequence {
        Sequence {
            tokens: tokens.into(),
            steps: steps.iter().rev().copied().collect(),
            pages: (0..tokens.len().div_ceil(PAGE)).map(|_| Arc::new(runner.alloc(Kind::Page).unwrap())).collect(),
            block: runner.alloc(Kind::Block).unwrap(),
            logits: vec![],
        }
    }
}

/// Runs the next step of all sequences together, if one has any left.
fn step(runner: &mut Runner, sequences: &mut [Sequence]) -> bool {
    let (mut parts, mut results) = (vec![], vec![]);
    for Sequence { tokens, steps, pages, block, logits } in sequences {
        let (start, Some(len @ 1..)) = (logits.len(), steps.pop()) else { continue };
        let pages = &pages[..(start + len).div_ceil(PAGE)];
        parts.push(Part { tokens: &tokens[start..][..len], start, pages, block, outputs: len, tentative: false });
        results.push((logits, len));
    }
    if parts.is_empty() {
        return false;
    }
    let logits = runner.run(&mut parts).unwrap();
    let mut rows = (0..).map(|index| logits.row(index)).map(|row| {
        let maxima = row.values.chunks(256).map(|run| run.iter().copied().fold(f32::MIN, f32::max));
        assert_eq!(row.maxima, maxima.collect::<Vec<_>>());
        row.values.to_vec()
    });
    results.into_iter().for_each(|(kept, len)| kept.extend(rows.by_ref().take(len)));
    true
}

/// The largest error in the log-probabilities of a position's best tokens.
fn error_at(row: &[f32], expected: &Expected, position: usize) -> f32 {
    let total = row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32;
    let best = expected.top_ids[position].iter().zip(&expected.top_logprobs[position]);
    best.map(|(&id, want)| (row[id as usize] - total - want).abs()).max_by(f32::total_cmp).unwrap()
}

fn judge(case: &str, logits: &[Vec<f32>], expected: &Expected, tolerance: (f32, f32)) {
    assert_eq!(logits.len(), expected.top_ids.len(), "{case}");
    let bounded = |position: usize| {
        let error = error_at(&logits[position], expected, position);
        assert!(error < tolerance.1, "{case}: off by {error} at position {position}");
        error
    };
    let mut errors: Vec<_> = (0..logits.len()).map(bounded).collect();
    errors.sort_by(f32::total_cmp);
    let (median, worst) = (errors[errors.len() / 2], errors[errors.len() - 1]);
    println!("{case}: median {median:.1e}, worst {worst:.1e}");
    assert!(median < tolerance.0, "{case}: the median position is off by {median}");

    let likeliest = |row: &Vec<f32>| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap() as u32;
    assert_eq!(
        logits[expected.prompt.len() - 1..].iter().map(likeliest).collect::<Vec<_>>(),
        expected.greedy,
        "{case}"
    );
}
