//! Measures one model on this machine: reading and writing by depth, and where their time goes.

mod drafts;

use std::sync::Arc;
use std::time::Instant;

pub use drafts::{Drafted, Drafts};
use hearth_models::Model;
use serde::Serialize;

use crate::logits::{RUN, Row};
use crate::plan::Cost;
use crate::runner::{Result, Runner};
use crate::state::{Kind, PAGE, Part, Region};
use crate::{Machine, Placement, Settings};

/// Tokens that the model writes first. They warm it up, and prompts are made of them, so that experts are chosen as for text.
const TEXT: usize = 384;

/// All that [`bench`] measures.
#[derive(Serialize)]
pub struct Report {
    /// Where the model is.
    pub placement: Placement,
    /// Bytes a second that the CPU reads from RAM.
    pub ram_bandwidth: f64,
    /// The same for the card and its memory, counting both sides of a copy.
    pub card_bandwidth: Option<f64>,
    /// By depth.
    pub depths: Vec<Depth>,
    /// What guessing ahead gains, which the depths leave out.
    pub drafts: Option<Drafts>,
}

/// The figures at one depth. Speeds are in tokens a second.
#[derive(Serialize)]
pub struct Depth {
    /// Tokens in the prompt.
    pub depth: usize,
    /// Reading that prompt, if there is one.
    pub read: Option<f64>,
    /// Writing after it.
    pub write: f64,
    /// The share of expert lookups that hit on the card.
    pub hit_rate: Option<f64>,
    /// Writing's share of what the measured bandwidths allow for the bytes that a token reads.
    pub of_ceiling: f64,
    /// Where the time of the prompt's last pass went.
    pub pass: Vec<Share>,
    /// Where the time of one writing step went.
    pub step: Vec<Share>,
}

/// One kind of work in a step.
#[derive(Default, Serialize)]
pub struct Share {
    /// Its name.
    pub kind: &'static str,
    /// Its time in all.
    pub seconds: f64,
    /// What one token reads.
    pub bytes: f64,
    /// What all tokens compute.
    pub operations: f64,
    /// The time of each launch, in order.
    pub microseconds: Vec<f32>,
}

/// Loads the model and, at each depth that fits its context, reads a fresh prompt and writes `tokens` tokens.
pub fn bench(settings: &Settings, model: &Model, depths: &[usize], tokens: usize) -> Result<Report> {
    let machine = Machine::new(&settings.machine())?;
    let options = settings.of(&model.name).runner();
    let mut runner = Runner::load(&machine, &model.gguf, &model.graph, &options)?;
    let (ram_bandwidth, card_bandwidth) = (ram_bandwidth(&machine), runner.card_bandwidth()?);
    let (mut random, context) = (fastrand::Rng::with_seed(0), runner.context());
    let mut text = vec![(runner.vocabulary() / 50) as u32];
    Sequence::new(&mut runner)?.write(&mut text, TEXT.min(context), &mut random)?;

    let mut report = Report { placement: runner.status(), ram_bandwidth, card_bandwidth, depths: vec![], drafts: None };
    for &depth in depths.iter().filter(|&&depth| depth.saturating_add(tokens) < context) {
        let mut sequence = Sequence::new(&mut runner)?;
        let mut ids: Vec<u32> = text.iter().copied().cycle().take(depth + 1).collect();
        let (started, mut pass) = (Instant::now(), vec![]);
        while sequence.done < depth {
            let (left, middle) = (depth - sequence.done, sequence.done);
            let len = left.div_ceil(left.div_ceil(sequence.runner.max_tokens()));
            pass = shares(sequence.profile(&ids[sequence.done..][..len])?, len, middle + len / 2);
        }
        let read = (depth > 0).then(|| depth as f64 / started.elapsed().as_secs_f64());

        let lookups = |runner: &Runner| {
            runner.status().card.map_or([0; 2], |card| [card.hits, card.cpu_misses + card.link_misses])
        };
        let (before, started) = (lookups(sequence.runner), Instant::now());
        sequence.write(&mut ids, tokens, &mut random)?;
        let (seconds, after) = (started.elapsed().as_secs_f64() / tokens as f64, lookups(sequence.runner));
        let [hits, misses] = [0, 1].map(|index| (after[index] - before[index]) as f64);
        let hit_rate = (hits + misses > 0.0).then(|| hits / (hits + misses));
        let step = shares(sequence.profile(&ids[ids.len() - 1..])?, 1, depth + tokens);

        let bytes = |kind: Option<&str>| {
            step.iter().filter(|share| kind.is_none_or(|kind| share.kind == kind)).map(|share| share.bytes).sum::<f64>()
        };
        let missed = bytes(Some("experts")) * (1.0 - hit_rate.unwrap_or(1.0));
        let from_ram =
            if card_bandwidth.is_some() { missed + report.placement.cpu_dense_bytes as f64 } else { bytes(None) };
        let least = from_ram / ram_bandwidth + card_bandwidth.map_or(0.0, |speed| (bytes(None) - from_ram) / speed);
        report.depths.push(Depth {
            depth,
            read,
            write: 1.0 / seconds,
            hit_rate,
            of_ceiling: least / seconds,
            pass,
            step,
        });
    }
    if settings.of(&model.name).draft {
        report.drafts = drafts::measure(&mut runner, &text, tokens)?;
    }
    Ok(Report { placement: runner.status(), ..report })
}

fn shares(timings: Vec<(Cost, f64)>, tokens: usize, depth: usize) -> Vec<Share> {
    let mut shares: Vec<Share> = vec![];
    for (cost, seconds) in timings {
        let index = shares.iter().position(|share| share.kind == cost.kind).unwrap_or_else(|| {
            shares.push(Share { kind: cost.kind, ..Share::default() });
            shares.len() - 1
        });
        let (share, [bytes, operations]) = (&mut shares[index], cost.at(depth));
        share.seconds += seconds;
        share.bytes += bytes;
        share.operations += operations * if cost.kind == Cost::HEAD { 1.0 } else { tokens as f64 };
        share.microseconds.push((seconds * 1e6) as f32);
    }
    shares.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    shares
}

fn ram_bandwidth(machine: &Machine) -> f64 {
    // More than a desktop's caches hold.
    const PIECES: usize = 2048;
    const PIECE: usize = 1 << 15;
    let (pool, words) = (machine.pool(false), vec![1u64; PIECES * PIECE]);
    let sweep = |_| {
        let started = Instant::now();
        pool.run(PIECES, &|piece| {
            _ = std::hint::black_box(words[piece * PIECE..][..PIECE].iter().step_by(8).sum::<u64>())
        });
        size_of_val(&*words) as f64 / started.elapsed().as_secs_f64()
    };
    (0..3).map(sweep).fold(0.0, f64::max)
}

struct Sequence<'a> {
    runner: &'a mut Runner,
    pages: Vec<Arc<Region>>,
    block: Region,
    done: usize,
}

impl<'a> Sequence<'a> {
    fn new(runner: &'a mut Runner) -> Result<Self> {
        Ok(Sequence { block: runner.alloc(Kind::Block)?, runner, pages: vec![], done: 0 })
    }

    fn step<T>(&mut self, tokens: &[u32], run: impl FnOnce(&mut Runner, &mut [Part]) -> Result<T>) -> Result<T> {
        let start = self.done;
        self.done += tokens.len();
        while self.pages.len() * PAGE < self.done {
            self.pages.push(Arc::new(self.runner.alloc(Kind::Page)?));
        }
        run(
            self.runner,
            &mut [Part { tokens, start, pages: &self.pages, block: &mut self.block, outputs: 1, tentative: false }],
        )
    }

    fn profile(&mut self, tokens: &[u32]) -> Result<Vec<(Cost, f64)>> {
        self.step(tokens, Runner::profile)
    }

    /// Appends `count` tokens to `ids`, whose last one has not been read yet.
    fn write(&mut self, ids: &mut Vec<u32>, count: usize, random: &mut fastrand::Rng) -> Result<()> {
        for _ in 0..count {
            let next = self.step(&ids[ids.len() - 1..], |runner, parts| Ok(draw(runner.run(parts)?.row(0), random)))?;
            ids.push(next);
        }
        Ok(())
    }
}

/// A likely token: the best one of a run of logits, where both choices are shaken. Greedy text would soon repeat itself
/// and flatter the expert cache.
fn draw(row: Row, random: &mut fastrand::Rng) -> u32 {
    let mut shaken = |values: &[f32]| {
        let keys = values.iter().map(|value| value + 2.0 * random.f32());
        keys.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(index, _)| index)
    };
    let first = shaken(row.maxima) * RUN;
    (first + shaken(&row.values[first..row.values.len().min(first + RUN)])) as u32
}
