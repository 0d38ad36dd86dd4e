//! The CPU's side of the experts that are not on the card, and how they are split between it and the link.
//!
//! The split follows speeds measured on this machine: the link's at load, and the CPU's from the misses themselves.

use std::sync::Arc;
use std::time::Instant;

use hearth_cpu::{Kernels, Pool};
use hearth_gpu::mail::{Orders, Post};
use hearth_quant::Route;

use super::cache::{Cache, Layer};
use super::mailbox::{Mailbox, SHARED_PASS};
use super::pins::Pins;
use super::spares::SPARES;

/// An expert with this many tokens keeps the CPU's arithmetic busy for about as long as reading it takes.
const TOKENS_PER_READ: f64 = 6.0;

/// The CPU's work to copy an expert for the link, in reads of it.
const COPYING: f64 = 1.0;

/// What it costs to begin at all in a writing step, in bytes that would take as long.
const CPU_START: f64 = 1.5e6;
const LINK_START: f64 = 2e5;

/// Steps for which spares are held without being needed.
const SPARES_STAY: u32 = 64;

pub struct Misses {
    pub mailbox: Mailbox,
    pub pool: Arc<Pool>,
    kernels: Kernels,
    routes: Vec<Route>,
    /// Whether the same misses must always go the same way.
    fixed: bool,
    /// Seconds for a byte of an expert on the link.
    link: f64,
    /// The same on the CPU, by [`work`], in a writing step and in a pass.
    cpu: [f64; 2],
    /// The spares that a layer has, and the steps since one needed that many.
    spares: (usize, u32),
    /// Lookups that hit, that the CPU served, and that went over the link.
    pub counts: [u64; 3],
}

/// The CPU's work on an expert with some tokens, in reads of it.
fn work(tokens: usize) -> f64 {
    (0.5 + tokens as f64 / TOKENS_PER_READ).max(1.0)
}

/// The same for some routes, in bytes.
fn bytes_of(layer: &Layer, routes: &[Route]) -> f64 {
    let mut counts = vec![0; layer.count()];
    routes.iter().for_each(|route| counts[route.expert as usize] += 1);
    counts.into_iter().filter(|&count| count > 0).map(work).sum::<f64>() * layer.slot_bytes as f64
}

impl Misses {
    pub fn new(mailbox: Mailbox, pool: Arc<Pool>, link: f64, fixed: bool) -> Misses {
        let kernels = Kernels::new(pool.clone());
        Misses {
            mailbox,
            pool,
            kernels,
            routes: vec![],
            fixed,
            link,
            cpu: [link / 2.0; 2],
            spares: (0, 0),
            counts: [0; 3],
        }
    }

    /// Bytes a second of experts: on the link, and on the CPU in a writing step and in a pass.
    pub fn bandwidths(&self) -> [f64; 3] {
        [self.link, self.cpu[0], self.cpu[1]].map(f64::recip)
    }

    /// What to tell the card in a writing step of `tokens` tokens.
    pub fn orders(&mut self, layers: &[Layer], tokens: usize, ticket: u32) -> Orders {
        // Spares hold no experts, so there are few.
        let most = if self.fixed { 0 } else { SPARES.min(2 + tokens / 2) };
        let (bytes, used) = layers.first().map_or((0.0, 0), |layer| (layer.slot_bytes as f64, layer.used));
        let time =
            |count: usize, start: f64, rate: f64| if count == 0 { 0.0 } else { (start + count as f64 * bytes) * rate };
        let by_link = std::array::from_fn(|misses| {
            let misses = misses.min(tokens * used);
            let time =
                |&sent: &usize| time(sent, LINK_START, self.link).max(time(misses - sent, CPU_START, self.cpu[0]));
            // The CPU gets some of many misses, or its speed might never be measured again.
            let shares = 0..=most.min(misses - usize::from(misses > 2));
            shares.min_by(|a, b| time(a).total_cmp(&time(b))).unwrap_or(0) as u8
        });
        // Steps of several sizes take turns, and an expert has to leave for each spare that comes back.
        let (needed, (held, since)) = (usize::from(by_link.into_iter().max().unwrap_or(0)), self.spares);
        self.spares = if needed >= held || since > SPARES_STAY { (needed, 0) } else { (held, since + 1) };
        Orders { ticket, by_link }
    }

    /// The spares that each layer needs for the last orders.
    pub fn spares(&self) -> usize {
        self.spares.0
    }

    /// Computes the CPU's share of a writing step's layer, and counts all its uses.
    pub fn serve(&mut self, cache: &mut Cache, index: usize, posts: &[Post], ticket: u32) {
        let (layer, mut routes) = (&cache.layers[index], std::mem::take(&mut self.routes));
        let (used, first) = (layer.used, layer.first);
        routes.clear();
        for (token, post) in (0..).zip(posts) {
            let own = (0..used).filter(|choice| post.on_cpu >> choice & 1 == 1);
            routes.extend(own.map(|choice| Route {
                token,
                expert: post.experts[choice].into(),
                factor: post.factors[choice],
            }));
        }
        if !routes.is_empty() {
            let started = Instant::now();
            self.experts(layer, posts.len(), &routes);
            self.mailbox.answer(index, ticket);
            learn(&mut self.cpu[0], started, CPU_START + bytes_of(layer, &routes));
        }
        self.routes = routes;
        let mut spares = 0..;
        for post in posts {
            let [on_cpu, on_link] = [post.on_cpu, post.on_link].map(|bits| u64::from(bits.count_ones()));
            self.counts[0] += used as u64 - on_cpu - on_link;
            self.counts[1] += on_cpu;
            self.counts[2] += on_link;
            for (choice, &expert) in post.experts[..used].iter().enumerate() {
                cache.used(first + usize::from(expert), (post.on_cpu | post.on_link) >> choice & 1 == 1);
            }
            for (choice, spare) in (0..used).filter(|choice| post.on_link >> choice & 1 == 1).zip(&mut spares) {
                cache.fetched(index, spare, first + usize::from(post.experts[choice]));
            }
        }
    }

    /// Whether the CPU takes a share of a pass of this length.
    pub fn shares_pass(&self, tokens: usize) -> bool {
        tokens <= SHARED_PASS && !self.fixed
    }

    /// Once a pass's routing is in the mailbox: leaves in `absent` the experts to send, and returns the CPU's routes,
    /// whose factors it sets to zero for the card.
    pub fn split_pass(&mut self, layer: &Layer, pins: &Pins, tokens: usize, absent: &mut Vec<usize>) -> Vec<Route> {
        let (places, pairs) = (self.mailbox.places, tokens * layer.used);
        // SAFETY: the card has written these and not yet been told to read them, and the two views lie apart.
        let (ids, factors) =
            unsafe { (self.mailbox.view::<u32>(places.ids, pairs), self.mailbox.view(places.factors, pairs)) };
        let mut counts = vec![0; layer.count()];
        ids.iter().for_each(|&expert| counts[expert as usize] += 1);
        absent.retain(|&expert| counts[expert] > 0);
        // To send what is not pinned, the CPU has to read it all the same.
        let copying = Vec::from_iter(
            (0..layer.count())
                .map(|expert| if counts[expert] > 0 && !layer.is_pinned(pins, expert) { COPYING } else { 0.0 }),
        );
        let extra = |expert: usize| work(counts[expert]) - copying[expert];
        absent.sort_by(|&a, &b| extra(b).total_cmp(&extra(a)));
        let (mut on_cpu, mut busy) =
            (vec![false; layer.count()], absent.iter().map(|&expert| copying[expert]).sum::<f64>());
        // It takes at least one, or its speed might never be measured again.
        while let Some(expert) = absent.pop() {
            (on_cpu[expert], busy) = (true, busy + extra(expert));
            if absent.last().is_some_and(|&next| (busy + extra(next)) * self.cpu[1] > absent.len() as f64 * self.link) {
                break;
            }
        }
        let pairs = (0..pairs).filter(|&pair| on_cpu[ids[pair] as usize]);
        let route = |pair: usize| Route {
            token: (pair / layer.used) as u32,
            expert: ids[pair],
            factor: std::mem::take(&mut factors[pair]),
        };
        pairs.map(route).collect()
    }

    /// Computes the CPU's share of a pass's layer.
    pub fn compute(&mut self, layer: &Layer, tokens: usize, routes: &[Route]) {
        let started = Instant::now();
        self.experts(layer, tokens, routes);
        learn(&mut self.cpu[1], started, bytes_of(layer, routes));
    }

    fn experts(&mut self, layer: &Layer, tokens: usize, routes: &[Route]) {
        layer.fetch(&self.pool, routes.iter().map(|route| route.expert as usize));
        let (places, len) = (self.mailbox.places, tokens * layer.width());
        // SAFETY: the views lie apart, the card has written its rows, and it reads the results only when told.
        let (x, out) = unsafe { (self.mailbox.view(places.to_cpu, len), self.mailbox.view(places.from_cpu, len)) };
        self.kernels.experts(layer.stacks.each_ref(), layer.activation, x, routes, out);
    }
}

/// Moves an estimate toward a sample, and not far for one that a page fault or another program has spoiled.
fn learn(seconds_per_byte: &mut f64, started: Instant, bytes: f64) {
    let sample = (started.elapsed().as_secs_f64() / bytes).min(3.0 * *seconds_per_byte);
    *seconds_per_byte += (sample - *seconds_per_byte) / 16.0;
}
