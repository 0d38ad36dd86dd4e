//! The prompt cache's index: which pieces of state exist for which tokens, and which to give up first.
//!
//! A node is one page or one snapshot of the fixed block, with the up to [`PAGE`] tokens that follow its parent, which
//! is a full page or a root. Nodes never change, and a node's key hashes its whole path. So equal state is found
//! once, and a node can be stored as a file of its own.

use std::cmp::Reverse;
use std::collections::HashMap;

use xxhash_rust::xxh3::Xxh3;

use crate::state::{Kind, PAGE};

/// Names a node, or the root of a model's nodes.
pub type Key = u128;

/// Conversations shorter than this, such as requests for a title, get a quarter of a full tier between them.
const MINOR: usize = 2048;
/// Snapshots of a path that are never thinned: those before and after the last two replies.
const NEWEST: usize = 4;
/// Shared snapshots of a path that are kept for as long as the path is in use, counted from its start.
const EARLIEST: usize = 3;

pub struct Tree<T> {
    nodes: HashMap<Key, Node<T>>,
    children: HashMap<Key, Vec<Key>>,
    /// Counts uses.
    pub clock: u64,
}

pub struct Node<T> {
    pub parent: Key,
    pub kind: Kind,
    pub tokens: Vec<u32>,
    /// The position after its last token.
    pub end: usize,
    /// The clock at its last use. No child's is later.
    pub used: u64,
    /// The length of the longest conversation that used it. No child's is greater.
    pub reach: usize,
    /// Whether more than one conversation goes on from this snapshot, or is expected to.
    pub shared: bool,
    /// The position from which the model wrote the tokens.
    pub reply_from: usize,
    pub item: T,
}

/// How far the tree follows some tokens.
#[derive(Debug, Default, PartialEq)]
pub struct Path {
    /// The pages that hold the first `common` tokens. The last may hold others after them.
    pub pages: Vec<Key>,
    /// The snapshots within those tokens, with their positions, in order.
    pub snapshots: Vec<(usize, Key)>,
    pub common: usize,
    pub ending: Ending,
}

/// Why a [`Path`] goes no further.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Ending {
    /// The tree or the tokens end there.
    #[default]
    Exhausted,
    /// An earlier prompt has other tokens there.
    Fork,
    /// An earlier reply has other tokens there: the client has rewritten it.
    Rewrite,
}

pub fn key(parent: Key, kind: Kind, tokens: &[u32]) -> Key {
    let mut hasher = Xxh3::with_seed(kind as u64);
    hasher.update(&parent.to_le_bytes());
    hasher.update(bytemuck::cast_slice(tokens));
    hasher.digest128()
}

/// The number of tokens that both begin with.
pub fn common(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl<T> Node<T> {
    pub fn new(parent: Key, kind: Kind, tokens: Vec<u32>, end: usize, item: T) -> Node<T> {
        Node { parent, kind, tokens, end, used: 0, reach: end, shared: false, reply_from: usize::MAX, item }
    }

    /// Sorts the least recently used first, and children before their parents.
    pub fn age(&self) -> (u64, Reverse<usize>) {
        (self.used, Reverse(self.end))
    }
}

impl<T> Tree<T> {
    pub fn new() -> Tree<T> {
        Tree { nodes: HashMap::new(), children: HashMap::new(), clock: 0 }
    }

    pub fn get(&self, key: Key) -> Option<&Node<T>> {
        self.nodes.get(&key)
    }

    pub fn get_mut(&mut self, key: Key) -> Option<&mut Node<T>> {
        self.nodes.get_mut(&key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, &Node<T>)> {
        self.nodes.iter().map(|(&key, node)| (key, node))
    }

    pub fn children(&self, parent: Key, kind: Kind) -> impl Iterator<Item = (Key, &Node<T>)> {
        let children = self.children.get(&parent).into_iter().flatten().map(|key| (*key, &self.nodes[key]));
        children.filter(move |(_, node)| node.kind == kind)
    }

    /// Adds a node, unless an equal one is there. Returns the one that is there now.
    pub fn insert(&mut self, node: Node<T>) -> (Key, &mut Node<T>) {
        let key = key(node.parent, node.kind, &node.tokens);
        let children = &mut self.children;
        let node = self.nodes.entry(key).or_insert_with(|| {
            children.entry(node.parent).or_default().push(key);
            node
        });
        (key, node)
    }

    /// Removes a node, or a root, and all that depends on it.
    pub fn remove(&mut self, key: Key) -> Vec<(Key, T)> {
        if let Some(parent) = self.get(key).map(|node| node.parent)
            && let Some(siblings) = self.children.get_mut(&parent)
        {
            siblings.retain(|&sibling| sibling != key);
            if siblings.is_empty() {
                self.children.remove(&parent);
            }
        }
        let (mut removed, mut open) = (vec![], vec![key]);
        while let Some(key) = open.pop() {
            open.extend(self.children.remove(&key).unwrap_or_default());
            removed.extend(self.nodes.remove(&key).map(|node| (key, node.item)));
        }
        removed
    }

    pub fn follow(&self, root: Key, tokens: &[u32]) -> Path {
        let (mut path, mut parent) = (Path::default(), root);
        for chunk in tokens.chunks(PAGE) {
            let pages = self.children(parent, Kind::Page).map(|(key, page)| (common(&page.tokens, chunk), key, page));
            let Some((len, key, page)) = pages.max_by_key(|(len, _, page)| (*len, page.used, page.end)) else { break };
            let blocks = self.children(parent, Kind::Block).filter(|(_, node)| chunk[..len].starts_with(&node.tokens));
            path.snapshots.extend(blocks.map(|(key, node)| (path.common + node.tokens.len(), key)));
            path.pages.extend((len > 0).then_some(key));
            path.common += len;
            if len < chunk.len().min(page.tokens.len()) {
                path.ending = if path.common >= page.reply_from { Ending::Rewrite } else { Ending::Fork };
            }
            if len < PAGE {
                break;
            }
            parent = key;
        }
        path.snapshots.sort_unstable();
        path
    }

    /// The shorter pages that this page makes needless.
    pub fn covered(&self, key: Key) -> Vec<Key> {
        let Some(page) = self.get(key).filter(|node| node.kind == Kind::Page) else { return vec![] };
        let siblings = self.children(page.parent, Kind::Page).filter(|&(sibling, _)| sibling != key);
        siblings.filter(|(_, sibling)| page.tokens.starts_with(&sibling.tokens)).map(|(key, _)| key).collect()
    }

    /// Marks as used what a conversation of length `reach` needs of a path: its pages, its last two snapshots, and
    /// its earliest shared ones.
    pub fn touch(&mut self, path: &Path, reach: usize) {
        self.clock += 1;
        let last = path.snapshots.iter().rev().take(2).map(|&(_, key)| key);
        for key in path.pages.iter().copied().chain(last).chain(self.earliest(path)) {
            if let Some(node) = self.nodes.get_mut(&key) {
                (node.used, node.reach) = (self.clock, node.reach.max(reach));
            }
        }
    }

    /// Makes the parents of nodes that were inserted with their own `used` and `reach` agree with them.
    pub fn settle(&mut self) {
        let mut deepest_first: Vec<_> = self.iter().map(|(key, node)| (Reverse(node.end), key)).collect();
        deepest_first.sort_unstable();
        for (_, key) in deepest_first {
            let Node { parent, used, reach, .. } = self.nodes[&key];
            self.clock = self.clock.max(used);
            if let Some(parent) = self.get_mut(parent) {
                (parent.used, parent.reach) = (parent.used.max(used), parent.reach.max(reach));
            }
        }
    }

    /// The snapshots that a path can spare. Going back to any point then costs at most twice what it did with all.
    pub fn thinned(&self, path: &Path) -> Vec<Key> {
        let (earliest, snapshots) = (self.earliest(path), &path.snapshots);
        let old = snapshots.len().saturating_sub(NEWEST);
        let (mut next, mut spare) = (snapshots.get(old).map_or(0, |&(position, _)| position), vec![]);
        for (index, &(position, key)) in snapshots[..old].iter().enumerate().rev() {
            let previous = index.checked_sub(1).map_or(0, |index| snapshots[index].0);
            if next - previous <= path.common - next && !earliest.contains(&key) {
                spare.push(key);
            } else {
                next = position;
            }
        }
        spare
    }

    fn earliest(&self, path: &Path) -> Vec<Key> {
        let keys = path.snapshots.iter().map(|&(_, key)| key);
        keys.filter(|&key| self.get(key).is_some_and(|node| node.shared)).take(EARLIEST).collect()
    }

    /// What must leave a tier, in order, for the sum of `size` to be within `limit`: the least recently used, but
    /// minor conversations first while they hold more than their share.
    pub fn surplus(&self, limit: u64, size: impl Fn(&Node<T>) -> u64) -> Vec<Key> {
        // Each size is asked for once: it may change meanwhile, as the saver lets go of a piece.
        let mut held: Vec<_> = self.iter().map(|(key, node)| (key, node, size(node))).filter(|it| it.2 > 0).collect();
        let mut total: u64 = held.iter().map(|(_, _, size)| size).sum();
        if total <= limit {
            return vec![];
        }
        held.sort_unstable_by_key(|(_, node, _)| node.age());
        let mut minor: u64 = held.iter().filter(|(_, node, _)| node.reach < MINOR).map(|(_, _, size)| size).sum();
        let mut leaving = vec![];
        held.retain(|&(key, node, size)| {
            let leaves = total > limit && minor > limit / 4 && node.reach < MINOR && node.used < self.clock;
            if leaves {
                (total, minor) = (total - size, minor - size);
                leaving.push(key);
            }
            !leaves
        });
        for (key, _, size) in held {
            if total > limit {
                total -= size;
                leaving.push(key);
            }
        }
        leaving
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    const ROOT: Key = 1;

    /// Each node's item is all the tokens up to its end.
    fn add(tree: &mut Tree<Vec<u32>>, tokens: &[u32]) -> Path {
        let (mut parent, mut end) = (ROOT, 0);
        for chunk in tokens.chunks(PAGE) {
            end += chunk.len();
            let node = |kind| Node::new(parent, kind, chunk.to_vec(), end, tokens[..end].to_vec());
            if end == tokens.len() {
                tree.insert(node(Kind::Block));
            }
            parent = tree.insert(node(Kind::Page)).0;
        }
        let path = tree.follow(ROOT, tokens);
        tree.touch(&path, tokens.len());
        path
    }

    #[test]
    fn finds_what_a_search_of_all_nodes_finds() {
        for seed in 0..20 {
            let (mut random, mut tree, mut seen) = (Rng::with_seed(seed), Tree::<Vec<u32>>::new(), vec![vec![]]);
            for _ in 0..40 {
                let mut tokens: Vec<u32> = random.choice(&seen).unwrap().clone();
                tokens.truncate(*random.clone().choice(&[usize::MAX, PAGE, random.usize(..3 * PAGE)]).unwrap());
                let more = *random.clone().choice(&[1, PAGE, random.usize(1..400)]).unwrap();
                tokens.extend((0..more).map(|_| random.u32(..3)));

                let path = tree.follow(ROOT, &tokens);
                let of = |kind| tree.iter().filter(move |(_, node)| node.kind == kind);
                let longest = of(Kind::Page).map(|(_, page)| common(&page.item, &tokens)).max().unwrap_or(0);
                let usable = of(Kind::Block).filter(|(_, node)| tokens[..longest].starts_with(&node.item));
                let mut usable: Vec<_> = usable.map(|(key, node)| (node.end, key)).collect();
                usable.sort_unstable();
                assert_eq!((path.common, &path.snapshots), (longest, &usable), "seed {seed}");
                let held: Vec<u32> = path.pages.iter().flat_map(|&key| tree.get(key).unwrap().tokens.clone()).collect();
                assert_eq!((path.pages.len(), &held[..longest]), (longest.div_ceil(PAGE), &tokens[..longest]));

                add(&mut tree, &tokens);
                seen.push(tokens);
                for key in tree.surplus(30, |_| 1) {
                    assert_eq!(tree.remove(key).len(), 1, "seed {seed}: a parent left before its child");
                }
                assert!(tree.nodes.len() <= 30);
                assert_eq!(tree.children.values().map(Vec::len).sum::<usize>(), tree.nodes.len());
            }
            tree.remove(ROOT);
            assert!(tree.nodes.is_empty() && tree.children.is_empty());
        }
    }

    #[test]
    fn old_snapshots_thin_out_but_the_shared_one_stays() {
        let (mut tree, tokens) = (Tree::new(), (0..20_000).collect::<Vec<u32>>());
        let system = add(&mut tree, &tokens[..150]).snapshots[0].1;
        tree.get_mut(system).unwrap().shared = true;
        for end in (200..=tokens.len()).step_by(200) {
            let path = add(&mut tree, &tokens[..end]);
            tree.thinned(&path).into_iter().for_each(|key| drop(tree.remove(key)));
        }
        let left: Vec<usize> = tree.follow(ROOT, &tokens).snapshots.iter().map(|&(position, _)| position).collect();
        assert!(left.len() <= 15 && left[0] == 150 && left.ends_with(&[19_400, 19_600, 19_800, 20_000]), "{left:?}");
        assert!(left.windows(2).all(|pair| pair[1] - pair[0] <= (20_000 - pair[1]).max(200)), "{left:?}");
    }

    #[test]
    fn any_number_of_side_requests_leaves_the_main_conversation() {
        let (mut tree, main) = (Tree::new(), vec![0; 3000]);
        add(&mut tree, &main);
        for side in 1..100 {
            add(&mut tree, &[side; 300]);
            tree.surplus(24, |_| 1).into_iter().for_each(|key| drop(tree.remove(key)));
        }
        assert_eq!(tree.follow(ROOT, &main).snapshots[0].0, 3000);
        assert_eq!(tree.follow(ROOT, &[99; 300]).snapshots[0].0, 300);
    }
}
