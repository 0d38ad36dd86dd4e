//! The expert cache against plain policies on a real model's routing, so that it is not fitted to random weights.
//!
//! The CPU reads some texts. Their routing is then played to the [`Cache`] as writing steps, one token each.
//!
//! ```sh
//! HEARTH_MODEL=$PWD/granite.gguf cargo test -p hearth-engine --lib replay -- --ignored --nocapture
//! ```

use std::collections::HashMap;
use std::sync::Arc;

use hearth_cpu::Pool;
use hearth_gpu::{Device, Emulation, Options};
use hearth_models::{Model, Plugins};
use hearth_plugin::Meta;
use hearth_quant::random;

use super::Card;
use super::arena::Arena;
use super::cache::{Cache, Layer};
use super::dense::Dense;
use super::link::Link;
use super::porter::Porter;
use super::slots::{Expert, Slots};
use crate::cpu::Segment;
use crate::machine::MachineOptions;
use crate::plan::{Checked, Step};
use crate::state::{PAGE, Part, Region};

/// Legal prose, a manual, Rust and Python.
const TEXTS: [&str; 4] = [
    include_str!("../../../../LICENSE-APACHE"),
    include_str!("../../../../docs/gpu-kernels.md"),
    include_str!("slots.rs"),
    include_str!("../../../../tests/bench/perplexity.py"),
];
/// Tokens of each text.
const TOKENS: usize = 2 * PAGE;
/// Steps in which the caches fill, and that are not counted.
const WARM_UP: usize = 64;

/// For each token, the experts that each layer chose, by their index among those of all layers.
type Routing = Vec<Vec<Vec<Expert>>>;

#[test]
#[ignore = "needs a MoE with a byte-level vocabulary, such as Granite 3.1 1B-A400M, in HEARTH_MODEL"]
fn with_a_quarter_resident_it_hits_within_three_points_of_plain_policies() {
    let path = std::env::var_os("HEARTH_MODEL").expect("HEARTH_MODEL names a GGUF file");
    let model = Model::open("model", path, &Plugins::load(&[])).unwrap();
    let checked = Checked::new(&model.gguf, &model.graph).unwrap();
    let routing: Routing = TEXTS.iter().flat_map(|text| record(&checked, &tokenize(&model, text))).collect();

    // Only the experts' formats matter, which sort them into sizes.
    let mut plan = checked.plan(0, None).unwrap();
    for step in &mut plan.steps {
        let Step::Experts(step) = step else { continue };
        for stack in [&mut step.gate, &mut step.up, &mut step.down] {
            *stack = random::stack(stack.format, stack.count, 8, stack.cols, 0);
        }
    }
    let layers = Layer::all_of(&[&plan], &mut Dense::default());
    let experts = layers.iter().map(Layer::count).sum();

    // With a half-life under one step, the latest use outweighs all before it.
    let plain = [("LRU", 0.9), ("decayed counts", 4.0), ("decayed counts", 16.0), ("decayed counts", 128.0)];
    let mut best = 0.0;
    for (name, half_life) in plain {
        let hits = percent(&routing, decayed_counts(experts, half_life));
        println!("{name}, half-life {half_life}: {hits:.1}%");
        best = hits.max(best);
    }
    let ours = [("fast", 2), ("slow", 0)].map(|(link, spares)| {
        let mut card = Simulated::new(&model, &layers, spares);
        let hits = percent(&routing, |layers| card.step(layers));
        println!(
            "ours on a {link} link: {hits:.1}%, {} admissions a step",
            card.cache.admissions as usize / routing.len()
        );
        hits
    });
    assert!(ours.iter().all(|&hits| hits >= best - 3.0), "{ours:.1?} against {best:.1}");
}

/// The start of an ASCII text as the longest pieces that the vocabulary has, which is close to what BPE gives.
fn tokenize(model: &Model, text: &str) -> Vec<u32> {
    let Meta::List(pieces) = &model.gguf.header().metadata["tokenizer.ggml.tokens"] else { panic!("no vocabulary") };
    let ids = pieces.iter().zip(0..).filter_map(|(piece, id)| match piece {
        Meta::Text(piece) => Some((piece.replace('Ġ', " ").replace('Ċ', "\n").into_bytes(), id)),
        _ => None,
    });
    let (ids, ascii) = (HashMap::<_, _>::from_iter(ids), Vec::from_iter(text.bytes().filter(u8::is_ascii)));
    let mut rest = &ascii[..];
    let next = || {
        let (len, id) = (1..=rest.len().min(32)).rev().find_map(|len| Some((len, *ids.get(&rest[..len])?)))?;
        rest = &rest[len..];
        Some(id)
    };
    std::iter::from_fn(next).take(TOKENS).collect()
}

/// Runs the model from cut to cut, since a segment remembers only its last layer's routes.
fn record(checked: &Checked, tokens: &[u32]) -> Routing {
    let (pool, table) = (Arc::new(Pool::new(2)), &checked.table);
    let (mut rows, mut routing, mut first) = (vec![0.0; tokens.len() * table.cols], vec![vec![]; tokens.len()], 0);
    for (&token, row) in tokens.iter().zip(rows.chunks_mut(table.cols)) {
        table.format.decode(table.row(token as usize), row);
    }
    for cuts in checked.cuts().windows(2) {
        let plan = checked.plan(cuts[0], Some(cuts[1])).unwrap();
        let layers = Layer::all_of(&[&plan], &mut Dense::default());
        let mut segment = Segment::new(plan, pool.clone());
        let pages = [(); TOKENS / PAGE].map(|()| Arc::new(Region::new(segment.page_bytes(), None).unwrap()));
        let mut block = Region::new(segment.block_bytes(), None).unwrap();
        rows = segment
            .run(
                &mut [Part { tokens, start: 0, pages: &pages, block: &mut block, outputs: 0, tentative: false }],
                &rows,
            )
            .into();
        let Some(layer) = layers.last() else { continue };
        for (token, routes) in routing.iter_mut().zip(segment.routes().chunks(layer.used)) {
            token.push(routes.iter().map(|route| first + route.expert as usize).collect());
        }
        first += layer.count();
    }
    routing
}

/// The share of uses that hit, where `step` gives a token's hits.
fn percent(routing: &Routing, mut step: impl FnMut(&[Vec<Expert>]) -> usize) -> f64 {
    let hits: usize = routing.iter().map(|layers| step(layers)).collect::<Vec<_>>()[WARM_UP..].iter().sum();
    100.0 * hits as f64 / routing[WARM_UP..].iter().flatten().flatten().count() as f64
}

/// After each step, of the experts that were resident or have just been used, those with the highest counts stay.
/// Copies cost it nothing, and all of its slots serve experts of any size.
fn decayed_counts(experts: usize, half_life: f64) -> impl FnMut(&[Vec<Expert>]) -> usize {
    let (mut counts, mut resident) = (vec![0.0f64; experts], vec![]);
    move |layers| {
        let (used, before) = (layers.concat(), resident.len());
        counts.iter_mut().for_each(|count| *count *= 0.5f64.powf(half_life.recip()));
        for &expert in &used {
            counts[expert] += 1.0;
            if !resident.contains(&expert) {
                resident.push(expert);
            }
        }
        let misses = resident.len() - before;
        resident.sort_by(|&a, &b| counts[b].total_cmp(&counts[a]));
        resident.truncate(experts / 4);
        used.len() - misses
    }
}

/// The cache, and what a writing step's kernels do with its directories.
struct Simulated {
    cache: Cache,
    directories: HashMap<u64, u64>,
    spares: usize,
}

impl Simulated {
    fn new(model: &Model, layers: &[Layer], spares: usize) -> Simulated {
        let device = Device::emulated(Emulation::default(), &Options { cache_dir: std::env::temp_dir(), nvrtc: None });
        let card = Arc::new(Card::new(&device, &MachineOptions::default()).unwrap());
        // Spares are lent once anything is pinned.
        let pins = card.pins(&model.gguf, &[&model.gguf.mappings()[0][..1]]);
        while pins.planned > pins.pinned_bytes() {
            std::thread::yield_now();
        }
        let sizes: Vec<usize> = layers.iter().flat_map(|layer| vec![layer.slot_bytes; layer.count()]).collect();
        let (room, link) = (sizes.iter().sum(), Link::new(&device, pins, Arc::new(Pool::new(1))).unwrap());
        let arena = Arena::new(card.alloc(room).unwrap(), 0, Porter::new(&device).unwrap());
        let cache = Cache::new(link, layers.into(), Slots::new(&sizes, room, sizes.len() / 4), arena, 0, false);
        Simulated { cache, directories: HashMap::new(), spares }
    }

    /// The card fetches a third of each layer's misses, as far as it has spares. Other copies take until the next step.
    fn step(&mut self, layers: &[Vec<Expert>]) -> usize {
        let (cache, mut hits) = (&mut self.cache, 0);
        cache.link.stream().sync().unwrap();
        self.directories.extend(cache.patches(self.spares).unwrap().into_iter().map(<(u64, u64)>::from));
        for (index, used) in layers.iter().enumerate() {
            (0..used.len()).for_each(|_| cache.admit(usize::MAX).unwrap());
            let layer = &cache.layers[index];
            let is_set = |word: usize| self.directories.get(&((layer.directory + 8 * word) as u64)) > Some(&0);
            let missed = Vec::from_iter(used.iter().copied().filter(|expert| !is_set(expert - layer.first)));
            let spares = (0..self.spares).take_while(|spare| is_set(layer.count() + 4 + spare)).count();
            used.iter().for_each(|expert| cache.used(*expert, missed.contains(expert)));
            (0..spares.min((missed.len() + 1) / 3)).for_each(|spare| cache.fetched(index, spare, missed[spare]));
            hits += used.len() - missed.len();
        }
        cache.age(1.0);
        hits
    }
}
