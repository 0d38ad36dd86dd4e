//! Guesses must change nothing: neither a runner's logits nor the engine's replies.

mod block;
mod files;
mod replies;

use std::sync::Arc;

use files::Files;
use hearth_engine::state::{Kind, PAGE, Part, Region};
use hearth_engine::{FEW, GpuOptions, Machine, MachineOptions, Runner, RunnerOptions};
use hearth_reference::NAMES;

use super::{SetUp, TOLERANCE_OF_PASSES, card, cpu, emulated, judge, resident};

#[test]
fn wrong_guesses_leave_no_trace_on_the_cpu() {
    check(&cpu(1), &NAMES, 0);
}

#[test]
fn wrong_guesses_leave_no_trace_on_the_emulator() {
    check(&emulated(resident(40)), &["qwen35moe"], PAGE - 12);
}

#[test]
#[ignore = "slow"]
fn wrong_guesses_leave_no_trace_in_any_family_on_the_emulator() {
    check(&emulated(resident(100)), &NAMES, PAGE - 40);
}

#[test]
#[ignore = "slow"]
fn wrong_guesses_leave_no_trace_in_rings_on_the_emulator() {
    check(&emulated(resident(100)), &["deepseek4", "glm5-next"], PAGE - 12);
}

#[test]
#[ignore = "needs a card"]
fn card_forgets_wrong_guesses() {
    check(&card(resident(50)), &NAMES, 0);
}

#[test]
fn on_the_cpu_a_token_has_the_same_bits_in_any_writing_step() {
    let (machine, _) = cpu(1);
    for name in NAMES {
        let (model, prompt) = (hearth_reference::model(name), hearth_reference::expected(name).prompt);
        let mut runner = Runner::load(&machine, &model.gguf, &model.graph, &RunnerOptions::default()).unwrap();
        let [alone, others @ ..] = [1, 3, FEW].map(|len| {
            let mut sequence = Sequence::new(&mut runner, 24);
            for tokens in prompt[..24].chunks(len) {
                let logits = runner.run(&mut [sequence.part(tokens, false)]).unwrap();
                sequence.logits.extend((0..len).map(|row| logits.row(row).values.to_vec()));
            }
            sequence.logits
        });
        assert!(others.iter().all(|other| *other == alone), "{name}");
    }
}

#[test]
fn a_fixed_placement_is_not_drafted() {
    let gpu = GpuOptions { fixed_placement: true, ..GpuOptions::default() };
    let machine = Machine::new(&MachineOptions { vram_mib: Some(0), gpu, ..MachineOptions::default() }).unwrap();
    let model = hearth_reference::model("llama");
    assert!(!Runner::load(&machine, &model.gguf, &model.graph, &RunnerOptions::default()).unwrap().can_guess());
}

struct Sequence {
    pages: Vec<Arc<Region>>,
    block: Region,
    logits: Vec<Vec<f32>>,
}

impl Sequence {
    fn new(runner: &mut Runner, len: usize) -> Sequence {
        let pages = (0..(len + FEW).div_ceil(PAGE)).map(|_| Arc::new(runner.alloc(Kind::Page).unwrap())).collect();
        Sequence { pages, block: runner.alloc(Kind::Block).unwrap(), logits: vec![] }
    }

    fn part<'a>(&'a mut self, tokens: &'a [u32], tentative: bool) -> Part<'a> {
        let (start, outputs) = (self.logits.len(), tokens.len());
        Part { tokens, start, pages: &self.pages, block: &mut self.block, outputs, tentative }
    }
}

/// Two sequences read `from` tokens at once. Then come steps of right tokens followed by wrong ones, and last a pass.
fn check((machine, _): &SetUp, names: &[&str], from: usize) {
    for name in names {
        let files = Files::of(name);
        let (model, expected) = (files.open(), hearth_reference::expected(name));
        let mut runner = Runner::load(machine, &model.gguf, &model.graph, &RunnerOptions::default()).unwrap();
        let tokens = [&expected.prompt[..], &expected.greedy[..expected.greedy.len() - 1]].concat();
        let mut sequences = [(); 2].map(|()| Sequence::new(&mut runner, tokens.len()));
        let (mut random, until) = (fastrand::Rng::with_seed(7), if from > 0 { PAGE + 12 } else { tokens.len() - 20 });
        let mut step = |sequences: &mut [Sequence; 2], lens: [(usize, usize); 2]| {
            let tried = [0, 1].map(|index| {
                let (start, (right, wrong)) = (sequences[index].logits.len(), lens[index]);
                Vec::from_iter((0..right + wrong).map(|at| tokens[start + at] ^ u32::from(at >= right)))
            });
            let tentative = lens.map(|(right, wrong)| wrong > 0 || (2..=FEW).contains(&right));
            let parts = sequences
                .iter_mut()
                .zip(&tried)
                .zip(tentative)
                .map(|((it, tried), tentative)| it.part(tried, tentative));
            let logits = runner.run(&mut Vec::from_iter(parts.filter(|part| part.outputs > 0))).unwrap();
            let rows = [0, 1].map(|index| {
                Vec::from_iter((0..lens[index].0).map(|row| logits.row(index * tried[0].len() + row).values.to_vec()))
            });
            let kept = sequences.iter_mut().enumerate().filter(|&(index, _)| tentative[index]);
            let mut kept = Vec::from_iter(kept.map(|(index, it)| it.part(&tried[index][..lens[index].0], false)));
            if !kept.is_empty() {
                runner.keep(&mut kept).unwrap();
            }
            sequences.iter_mut().zip(rows).for_each(|(sequence, rows)| sequence.logits.extend(rows));
        };
        step(&mut sequences, [(from.max(FEW + 1), 0); 2]);
        while sequences.iter().all(|sequence| sequence.logits.len() + FEW < until) {
            let first = random.usize(0..=FEW);
            let lens = [first, random.usize(usize::from(first == 0)..=FEW - first)];
            step(
                &mut sequences,
                lens.map(|len| (random.usize(len.min(1)..=len), len)).map(|(right, len)| (right, len - right)),
            );
        }
        let rest = sequences.each_ref().map(|sequence| (tokens.len() - sequence.logits.len(), 0));
        step(&mut sequences, rest);
        sequences.iter().for_each(|sequence| judge(name, &sequence.logits, &expected, TOLERANCE_OF_PASSES));
    }
}
