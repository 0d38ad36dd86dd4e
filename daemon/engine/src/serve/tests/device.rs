//! A pretended runner. Its pages hold token ids and its block their hash, and the next token is a hash of both: any
//! state that is stale, torn or another's changes the reply.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use hearth_models::Gguf;
use hearth_plugin::Graph;

use crate::forecast::Forecast;
use crate::logits::{Logits, RUN, Shortlist, maximum};
use crate::machine::{Fit, MachineOptions};
use crate::runner::{Error, FEW, Result, RunnerOptions};
use crate::state::{Kind, PAGE};
use crate::status::{CardStatus, Placement};

pub const VOCABULARY: usize = 300;
/// Tokens from here on are never written.
pub const ORDINARY: u32 = 200;
/// Tokens that make a step go wrong.
pub const POISON: u32 = 297;
pub const PANIC: u32 = 298;
pub const LOSE: u32 = 299;

/// The folders of the machines that exist.
pub static OPEN: Mutex<Vec<PathBuf>> = Mutex::new(vec![]);

/// Those of the machines that were asked to unpin closed files.
pub static SWEPT: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

/// The regions that another program holds, by the machine's folder.
pub static TAKEN: Mutex<BTreeMap<PathBuf, usize>> = Mutex::new(BTreeMap::new());
/// Whoever holds it holds up the loads of models named `hung`.
pub static DISK: Mutex<()> = Mutex::new(());

fn taken(folder: &PathBuf) -> usize {
    TAKEN.lock().unwrap().get(folder).copied().unwrap_or(0)
}

fn mix(hash: u32, token: u32) -> u32 {
    (hash ^ token).wrapping_mul(0x9e37_79b1).rotate_left(13).wrapping_add(1)
}

/// The likeliest token after these.
pub fn next(tokens: &[u32]) -> u32 {
    tokens.iter().copied().fold(0, mix) % ORDINARY
}

/// A card with room for `vram_mib` regions. It is crowded when half full, and holds a model for each 32 of them.
pub struct Machine {
    folder: PathBuf,
    taken: usize,
    room: Option<usize>,
    regions: Arc<()>,
    runners: Arc<()>,
    raced: AtomicBool,
}

pub struct Runner {
    room: Option<usize>,
    regions: Arc<()>,
    _counted: Arc<()>,
    recurrent: bool,
    /// Without experts no card is crowded, and state may take all the room that passes need.
    dense: bool,
    placed: Forecast,
    drafts: bool,
    context: usize,
    uses: Vec<f32>,
    tried: Vec<(usize, Vec<u32>)>,
    values: Vec<f32>,
    maxima: Vec<f32>,
}

pub struct Region {
    words: Mutex<Vec<u32>>,
    _counted: Arc<()>,
}

pub type Part<'a> = crate::state::Part<'a, Region>;

impl Machine {
    pub fn new(options: &MachineOptions) -> Result<Machine> {
        let (folder, room) = (options.cache_dir.clone(), options.vram_mib.filter(|&room| room > 0));
        OPEN.lock().unwrap().push(folder.clone());
        let taken = taken(&folder);
        let (regions, runners, raced) = Default::default();
        Ok(Machine { folder, taken, room: room.map(|room| room - taken), regions, runners, raced })
    }

    pub fn sweep(&self) {
        SWEPT.lock().unwrap().insert(self.folder.clone());
    }

    pub fn fit(&self) -> Option<Fit> {
        self.room.map(|_| match taken(&self.folder).cmp(&self.taken) {
            std::cmp::Ordering::Less => Fit::Loose,
            std::cmp::Ordering::Equal => Fit::Right,
            std::cmp::Ordering::Greater => Fit::Tight,
        })
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        OPEN.lock().unwrap().retain(|folder| *folder != self.folder);
    }
}

impl Runner {
    /// The file's name says what kind of model it is.
    pub fn load(machine: &Machine, file: &Gguf, graph: &Graph, options: &RunnerOptions) -> Result<Runner> {
        let name = file.path().file_name().unwrap().to_str().unwrap();
        if name.starts_with("broken") {
            return Err(Error::Unfit("it is broken".into()));
        }
        if name.starts_with("hung") {
            drop(DISK.lock());
        }
        // The other program is still growing when the card is first measured.
        if machine.taken > 0 && !machine.raced.swap(true, Relaxed) {
            return Err(Error::Full);
        }
        if let Some(room) = machine.room {
            assert!(Arc::strong_count(&machine.runners) <= (room / 32).max(1), "too many models on the card");
            assert!(Arc::strong_count(&machine.runners) > 1 || Arc::strong_count(&machine.regions) == 1, "a leak");
        }
        Ok(Runner {
            room: machine.room,
            regions: machine.regions.clone(),
            _counted: machine.runners.clone(),
            placed: Runner::forecast(machine, file, graph, options)?,
            drafts: name.contains("drafting"),
            dense: name.starts_with("dense"),
            recurrent: name.starts_with("recurrent"),
            context: if name.starts_with("narrow") { 100 } else { options.context.unwrap_or(graph.context) },
            uses: vec![0.0],
            tried: vec![],
            values: vec![],
            maxima: vec![],
        })
    }

    pub fn forecast(machine: &Machine, _: &Gguf, _: &Graph, _: &RunnerOptions) -> Result<Forecast> {
        Ok(Forecast { cpu_layers: machine.taken > 0, ..Forecast::default() })
    }

    pub fn placed(&self) -> &Forecast {
        &self.placed
    }

    pub fn run(&mut self, parts: &mut [Part]) -> Result<Logits<'_>> {
        assert!(parts.iter().map(|part| part.tokens.len()).sum::<usize>() <= self.max_tokens().max(FEW));
        assert!(self.tried.is_empty(), "a tentative step was not completed");
        self.values.clear();
        self.uses[0] += 1.0;
        for part in parts {
            self.tried.extend(part.tentative.then(|| (part.start, part.tokens.to_vec())));
            assert!(!part.tokens.contains(&PANIC), "a bug");
            if part.tokens.contains(&LOSE) {
                return Err(Error::Lost("it fell off the bus".into()));
            }
            for (position, &token) in (part.start..).zip(part.tokens) {
                part.pages[position / PAGE].words.lock().unwrap()[position % PAGE] = token;
            }
            let mut rows = vec![];
            part.pages.iter().for_each(|page| rows.extend_from_slice(&page.words.lock().unwrap()));
            let end = part.start + part.tokens.len();
            if let Some(hash) = part.block.words.get_mut().unwrap().first_mut() {
                let after = part.tokens.iter().copied().fold(*hash, mix);
                assert_eq!(after, rows[..end].iter().copied().fold(0, mix), "the block does not fit the pages");
                *hash = if part.tentative { *hash } else { after };
            }
            for end in end + 1 - part.outputs..=end {
                let mut row = [0.0; VOCABULARY];
                row[next(&rows[..end]) as usize] = if rows[..end].contains(&POISON) { f32::NAN } else { 10.0 };
                self.values.extend(row);
            }
        }
        self.maxima = self.values.chunks(VOCABULARY).flat_map(|row| row.chunks(RUN)).map(maximum).collect();
        Ok(Logits { vocabulary: VOCABULARY, values: &self.values, maxima: &self.maxima })
    }

    pub fn can_guess(&self) -> bool {
        true
    }

    pub fn has_draft_block(&self) -> bool {
        self.drafts
    }

    /// It is wrong at every fifth position.
    pub fn guess(&mut self, part: &mut Part, _: bool) -> Result<Shortlist<'_>> {
        part.pages[part.start / PAGE].words.lock().unwrap()[part.start % PAGE] = part.tokens[0];
        let rows: Vec<u32> = part.pages.iter().flat_map(|page| page.words.lock().unwrap().clone()).collect();
        self.values = vec![0.0; VOCABULARY];
        self.values[next(&rows[..=part.start]) as usize ^ usize::from(part.start.is_multiple_of(5))] = 10.0;
        Ok(Shortlist { logits: &self.values, tokens: None })
    }

    pub fn keep(&mut self, parts: &mut [Part]) -> Result<()> {
        assert_eq!(parts.len(), self.tried.len());
        for (part, (start, tried)) in parts.iter_mut().zip(self.tried.drain(..)) {
            assert!(part.start == start && tried.starts_with(part.tokens));
            if let Some(hash) = part.block.words.get_mut().unwrap().first_mut() {
                *hash = part.tokens.iter().copied().fold(*hash, mix);
            }
        }
        Ok(())
    }

    fn held(&self) -> usize {
        Arc::strong_count(&self.regions) - 2
    }

    pub fn alloc(&mut self, kind: Kind) -> Result<Region> {
        if self.room.is_some_and(|room| self.held() >= room) {
            return Err(Error::Full);
        }
        Ok(Region { words: Mutex::new(vec![0; self.bytes(kind) / 4]), _counted: self.regions.clone() })
    }

    pub fn copy(&mut self, from: &Region, to: &mut Region) -> Result<()> {
        to.load(bytemuck::cast_slice(&from.words.lock().unwrap()))
    }

    pub fn bytes(&self, kind: Kind) -> usize {
        match kind {
            Kind::Page => 4 * PAGE,
            Kind::Block => usize::from(self.recurrent) * (64 << 10),
        }
    }

    pub fn layout(&self) -> u64 {
        self.on_card().into()
    }

    /// Shrinks as pages are taken, as on a real card.
    pub fn max_tokens(&self) -> usize {
        let left = self.room.filter(|_| self.dense).map(|room| room.saturating_sub(self.held()));
        left.map_or(700 - self.held().min(100), |left| (64 * left).max(FEW))
    }

    pub fn tidy(&mut self) -> Result<bool> {
        Ok(false)
    }

    pub fn crowded(&self) -> bool {
        !self.dense && self.room.is_some_and(|room| self.held() > room / 2)
    }

    pub fn on_card(&self) -> bool {
        self.room.is_some()
    }

    pub fn vocabulary(&self) -> usize {
        VOCABULARY
    }

    pub fn context(&self) -> usize {
        self.context
    }

    /// Its `hits` are all steps so far, by the use counts.
    pub fn status(&self) -> Placement {
        let hits = self.uses[0] as u64;
        let status = |bytes| CardStatus { budget_bytes: bytes, expert_bytes: bytes, hits, ..CardStatus::default() };
        let card = self.room.map(|room| status(room << 25));
        Placement { card, ..Placement::default() }
    }

    pub fn uses(&self) -> Vec<f32> {
        self.uses.clone()
    }

    pub fn set_uses(&mut self, uses: &[f32]) {
        self.uses = uses.to_vec();
    }
}

impl Region {
    pub fn save(&self, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(bytemuck::cast_slice(&self.words.lock().unwrap()));
        Ok(())
    }

    pub fn load(&mut self, bytes: &[u8]) -> Result<()> {
        bytemuck::cast_slice_mut(self.words.get_mut().unwrap()).copy_from_slice(bytes);
        Ok(())
    }
}
