//! The prompt cache: state that was computed before, found by its tokens. `docs/prompt-cache.md` has the rules.
//!
//! This file takes state in and gives it back. [`tree`] is the index, and [`tiers`] moves pieces between the card,
//! RAM and [`disk`].

mod disk;
mod saver;
mod tiers;
mod tree;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

pub use disk::Folder;
use saver::Saved;
pub use tiers::Activity;
use tiers::Tiers;
pub use tree::{Ending, common};
use tree::{Key, Node, Path, Tree};

use super::device::{Region, Runner};
use super::{CacheEntry, CacheLimits, CacheSize};
use crate::runner::{Error, Result};
use crate::state::{Kind, PAGE};

/// State that is larger than this for each token of its conversation is not worth the drive's wear.
const DISK_BYTES_PER_TOKEN: usize = 512 << 10;

pub struct Cache {
    tree: Tree<Piece>,
    tiers: Tiers,
    /// The tree's clock when the latest request began.
    arrival: u64,
}

/// The root of all state that fits one model as it is loaded.
#[derive(Clone, PartialEq)]
pub struct Shelf {
    pub root: Key,
    pub model: Arc<str>,
}

/// The copies of one page or snapshot. A piece with none is removed.
struct Piece {
    shelf: Shelf,
    bytes: usize,
    /// The copy that a step can use. It belongs to the shelf's runner, and is shared with running sequences.
    live: Option<Arc<Region>>,
    /// Whether `live` is on the card. Otherwise it is the copy in RAM.
    on_card: bool,
    saved: Option<Saved>,
    on_disk: bool,
    /// Whether it should go to disk, if it is not there.
    durable: bool,
    resumed: bool,
}

/// A sequence's state, to be kept.
pub struct State<'a> {
    /// The tokens that it has been computed for.
    pub tokens: &'a [u32],
    pub pages: &'a [Arc<Region>],
    /// The fixed block after those tokens, and whether other conversations are expected to go on from it.
    pub snapshot: Option<(Region, bool)>,
    /// The length of the sequence's prompt.
    pub prompt: usize,
}

/// What the cache had for some tokens.
#[derive(Clone, Copy, Default)]
pub struct Found {
    /// Tokens that need not be read.
    pub cached: usize,
    /// Tokens that were seen before. They are more where the last snapshot lies further back.
    pub common: usize,
    pub ending: Ending,
}

impl Cache {
    /// `wake` is called from another thread when [`Cache::tend`] has work.
    pub fn open(folder: Folder, limits: CacheLimits, wake: impl Fn() + Send + 'static) -> std::io::Result<Cache> {
        Ok(Cache { tree: Tree::new(), tiers: Tiers::new(folder, limits, wake)?, arrival: 0 })
    }

    /// New state, for which idle state leaves the card if it must.
    pub fn alloc(&mut self, runner: &mut Runner, kind: Kind) -> Result<Region> {
        self.tiers.stale = true;
        loop {
            match runner.alloc(kind) {
                Err(Error::Full) if self.make_room() => {}
                result => return result,
            }
        }
    }

    /// How many of these tokens [`Cache::restore`] would find.
    pub fn cached(&self, runner: &Runner, shelf: &Shelf, tokens: &[u32]) -> usize {
        usable(runner, &self.tree.follow(shelf.root, tokens))
    }

    /// Makes the state for as many of `tokens` as the cache has: fills `pages` and returns the block. At `deadline`
    /// it returns `None`, and goes on with the same `pages` when called again.
    pub fn restore(
        &mut self,
        runner: &mut Runner,
        shelf: &Shelf,
        tokens: &[u32],
        pages: &mut Vec<Arc<Region>>,
        deadline: Instant,
    ) -> Result<Option<(Region, Found)>> {
        // A piece that turns out damaged or lost is removed, and then the search starts over.
        'search: loop {
            let path = self.tree.follow(shelf.root, tokens);
            self.touch(&path, tokens.len());
            self.arrival = self.tree.clock;
            let (snapshot, cached) = (path.snapshots.last().copied(), usable(runner, &path));
            pages.truncate(cached / PAGE);
            for &key in &path.pages[pages.len()..cached / PAGE] {
                let Some(page) = self.share(runner, key)? else { continue 'search };
                pages.push(page);
                if Instant::now() > deadline {
                    return Ok(None);
                }
            }
            if cached % PAGE > 0 {
                let Some(page) = self.copy(runner, path.pages[cached / PAGE], Kind::Page)? else { continue };
                pages.push(Arc::new(page));
            }
            let block = match snapshot {
                Some((_, key)) => self.copy(runner, key, Kind::Block)?,
                None => Some(self.alloc(runner, Kind::Block)?),
            };
            let Some(block) = block else {
                pages.truncate(cached / PAGE);
                continue;
            };
            if let Some(node) = snapshot.and_then(|(_, key)| self.tree.get_mut(key)) {
                node.shared |= std::mem::replace(&mut node.item.resumed, true);
            }
            return Ok(Some((block, Found { cached, common: path.common, ending: path.ending })));
        }
    }

    /// Takes in a sequence's state. The sequence may go on adding rows to its last page.
    pub fn keep(&mut self, runner: &Runner, shelf: &Shelf, mut state: State) {
        let (mut parent, mut end) = (shelf.root, 0);
        let reach = state.tokens.len().max(state.prompt);
        let durable = runner.bytes(Kind::Page) + runner.bytes(Kind::Block) <= reach * DISK_BYTES_PER_TOKEN;
        for (chunk, page) in state.tokens.chunks(PAGE).zip(state.pages) {
            end += chunk.len();
            let insert = |tree: &mut Tree<Piece>, kind, region: Arc<Region>, shared: bool| {
                let piece = Piece::new(shelf.clone(), runner.bytes(kind));
                let node = Node { reply_from: state.prompt, ..Node::new(parent, kind, chunk.to_vec(), end, piece) };
                let (key, node) = tree.insert(node);
                node.shared |= shared;
                node.item.durable |= durable;
                node.item.adopt(region, runner.on_card());
                key
            };
            if let Some((block, shared)) = state.snapshot.take_if(|_| end == state.tokens.len()) {
                insert(&mut self.tree, Kind::Block, Arc::new(block), shared);
            }
            let longer = |(_, page): (Key, &Node<Piece>)| page.end > end && page.tokens.starts_with(chunk);
            if chunk.len() == PAGE || !self.tree.children(parent, Kind::Page).any(longer) {
                parent = insert(&mut self.tree, Kind::Page, page.clone(), false);
                // A file of the shorter page stays until the longer one has its own.
                self.tree.covered(parent).into_iter().for_each(|key| self.change(key, Piece::leave_memory));
            }
        }
        let path = self.tree.follow(shelf.root, state.tokens);
        self.touch(&path, reach);
        self.tree.thinned(&path).into_iter().for_each(|key| self.remove(key));
    }

    /// Removes all state that may share a page with these tokens.
    pub fn distrust(&mut self, shelf: &Shelf, tokens: &[u32]) {
        let first = [Kind::Page, Kind::Block].into_iter().flat_map(|kind| self.tree.children(shelf.root, kind));
        let related: Vec<Key> = first.filter(|(_, node)| node.tokens[0] == tokens[0]).map(|(key, _)| key).collect();
        related.into_iter().for_each(|key| self.remove(key));
    }

    /// Removes the state of one model or of all, and says what that was.
    pub fn clear(&mut self, model: Option<&str>) -> Vec<CacheEntry> {
        self.pause();
        let meant = |name: &str| model.is_none_or(|model| model == name);
        let removed = self.list().into_iter().filter(|entry| meant(&entry.model)).collect();
        self.select(|node| meant(&node.item.shelf.model)).into_iter().for_each(|key| self.remove(key));
        self.empty_trash();
        removed
    }

    pub fn list(&self) -> Vec<CacheEntry> {
        let mut models = BTreeMap::<&str, CacheEntry>::new();
        for (key, node) in self.tree.iter() {
            let model = &*node.item.shelf.model;
            let entry = models.entry(model).or_insert_with(|| CacheEntry { model: model.into(), ..Default::default() });
            node.item.count(&mut entry.size);
            match node.kind {
                Kind::Block => entry.snapshots += 1,
                Kind::Page => {
                    entry.tokens += node.tokens.len();
                    entry.conversations += usize::from(self.tree.children(key, Kind::Page).next().is_none());
                }
            }
        }
        models.into_values().collect()
    }

    pub fn size(&self) -> CacheSize {
        let mut size = CacheSize::default();
        self.tree.iter().for_each(|(_, node)| node.item.count(&mut size));
        size
    }

    /// A full page that steps can read.
    fn share(&mut self, runner: &mut Runner, key: Key) -> Result<Option<Arc<Region>>> {
        if let Some(page) = self.tree.get(key).and_then(|node| node.item.live.clone()) {
            return Ok(Some(page));
        }
        let page = self.copy(runner, key, Kind::Page)?.map(Arc::new);
        Ok(page.inspect(|page| self.change(key, |piece| piece.adopt(page.clone(), runner.on_card()))))
    }

    /// A piece's state in a new region, from its fastest copy.
    fn copy(&mut self, runner: &mut Runner, key: Key, kind: Kind) -> Result<Option<Region>> {
        let mut region = self.alloc(runner, kind)?;
        let Some(Node { item: piece, .. }) = self.tree.get_mut(key) else { return Ok(None) };
        if let Some(live) = &piece.live {
            runner.copy(live, &mut region)?;
        } else if let Some(saved) = &piece.saved {
            region.load(saved)?;
        } else {
            let mut saved = saver::buffer(runner.bytes(kind))?;
            if let Err(error) = self.tiers.folder.read(key, &mut saved) {
                log::warn!("dropping entry {key:032x} of the prompt cache: {error}");
                self.remove(key);
                return Ok(None);
            }
            region.load(&saved)?;
            piece.saved = Some(Arc::new(saved));
        }
        Ok(Some(region))
    }

    fn touch(&mut self, path: &Path, reach: usize) {
        self.tiers.stale = true;
        self.tree.touch(path, reach);
    }

    /// The nodes that pass a test, least recently used first.
    fn select(&self, test: impl Fn(&Node<Piece>) -> bool) -> Vec<Key> {
        let nodes = self.tree.iter().filter(|(_, node)| test(node));
        let mut nodes: Vec<_> = nodes.map(|(key, node)| (node.age(), key)).collect();
        nodes.sort_unstable();
        nodes.into_iter().map(|(_, key)| key).collect()
    }

    /// Changes a piece if it is still there, and removes it if that leaves it no copy.
    fn change(&mut self, key: Key, change: impl FnOnce(&mut Piece)) {
        let Some(Node { item: piece, .. }) = self.tree.get_mut(key) else { return };
        change(piece);
        if !piece.in_memory() && !piece.on_disk {
            self.remove(key);
        }
    }

    fn remove(&mut self, key: Key) {
        self.tiers.stale = true;
        let removed = self.tree.remove(key).into_iter();
        self.tiers.trash.extend(removed.filter(|(_, piece)| piece.on_disk).map(|(key, _)| key));
    }
}

/// Pages can be cut anywhere, but fixed state cannot be rewound.
fn usable(runner: &Runner, path: &Path) -> usize {
    if runner.bytes(Kind::Block) == 0 {
        path.common
    } else {
        path.snapshots.last().map_or(0, |&(position, _)| position)
    }
}

impl Piece {
    fn new(shelf: Shelf, bytes: usize) -> Piece {
        Piece { shelf, bytes, live: None, on_card: false, saved: None, on_disk: false, durable: false, resumed: false }
    }

    fn adopt(&mut self, region: Arc<Region>, on_card: bool) {
        self.live.get_or_insert(region);
        self.on_card = on_card;
        self.saved.take_if(|_| !on_card);
    }

    fn leave_memory(&mut self) {
        (self.live, self.saved) = (None, None);
    }

    fn in_memory(&self) -> bool {
        self.live.is_some() || self.saved.is_some()
    }

    /// Whether dropping the live copy would free it.
    fn is_idle(&self) -> bool {
        self.live.as_ref().is_some_and(|live| Arc::strong_count(live) == 1)
    }

    fn bytes_if(&self, held: bool) -> u64 {
        if held { self.bytes as u64 } else { 0 }
    }

    fn count(&self, size: &mut CacheSize) {
        size.gpu_bytes += self.bytes_if(self.live.is_some() && self.on_card);
        size.ram_bytes += self.bytes_if(self.live.is_some() && !self.on_card || self.saved.is_some());
        size.disk_bytes += self.bytes_if(self.on_disk);
    }
}
