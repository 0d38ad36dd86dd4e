//! Products and experts for a reading pass.
//!
//! Experts that are not resident cross PCIe once, in groups, through a ring of staging slots. In a long pass all of them
//! do, and the copies run ahead of the compute as far as the ring allows. In a short one the host first looks at the
//! routing: unused experts stay where they are, and the CPU takes those with few tokens.

use hearth_gpu::{Event, Experts, ExpertsShape, Gemm, Launch, Routing};
use hearth_quant::Matrix;

use super::arena::{ALIGN, Lease};
use super::cache::{Cache, Layer};
use super::frame::{Frame, Fused, Operand};
use super::lower::{ROW_THREADS, Task, Writer};
use super::lower_few::shape_of;
use super::mailbox::Mailbox;
use super::misses::Misses;
use crate::plan::{self, End, Expr};
use crate::runner::Result;

/// One layer's experts in a pass.
pub struct PassExperts {
    layer: usize,
    experts: std::rc::Rc<Experts>,
    /// The input as f16, the results of all pairs of token and choice, and the routing's ids, factors, counts and scratch.
    buffers: [Operand; 6],
    rank: Operand,
    weights: Operand,
    scales: Operand,
    to_cpu: Fused,
    /// Its `n` tells whether the CPU has a share.
    sum: Fused,
}

impl Writer<'_, '_> {
    pub fn pass_products(&mut self, x: &Expr, products: &[(Matrix, End)]) -> Result<()> {
        let (x, units) = self.halves_in_units(x);
        for (matrix, end) in products {
            let (epilogue, operands) = self.epilogue(end, units);
            let gemm = Gemm::new(self.all.device.info(), shape_of(matrix), &epilogue)?;
            let weights = self.all.dense.place(&matrix.data);
            self.needs(gemm.sources());
            self.push(move |frame| {
                Ok(gemm.launch(
                    frame.stream,
                    frame.get(weights),
                    frame.get(x),
                    frame.tokens,
                    &[&frame.args(&operands)],
                )?)
            });
        }
        Ok(())
    }

    pub fn pass_experts(&mut self, step: &plan::Experts) -> Result<()> {
        let (count, used, width) = (step.gate.count, step.used, step.gate.cols);
        let shape = ExpertsShape {
            count,
            used,
            width,
            hidden: step.gate.rows,
            mixing: step.mixing,
            activation: step.activation,
            biased: step.gate.biases.is_some(),
            formats: [step.gate.format, step.up.format, step.down.format],
            offsets: self.all.layers[self.layer].offsets,
            rank: self.columns(step.rank),
            weights: self.columns(step.weights),
        };
        let experts = std::rc::Rc::new(Experts::new(self.all.device.info(), shape)?);
        self.needs(experts.sources());
        let sizer = experts.clone();
        let buffers @ [_, pairs, _, factors, ..] = [
            self.halves(&step.x),
            self.temporary(move |tokens, _| 4 * width * used * tokens),
            self.temporary(move |tokens, _| 4 * used * tokens),
            self.temporary(move |tokens, _| 4 * used * tokens),
            self.temporary(move |_, _| 4 * count),
            self.temporary(move |tokens, _| sizer.scratch_bytes(tokens)),
        ];
        let places = Mailbox::places(&self.all.layers);
        let to_cpu = self.store_kernel(&step.x, "float", Operand::Mail(places.to_cpu));

        let mut code = self.code();
        let [pairs, factors, from_cpu] = [pairs, factors, Operand::Mail(places.from_cpu)].map(|o| code.argument(o));
        let end = code.end(&step.end);
        let body = format!(
            "sum_pairs<{width}, {used}>({pairs}, (const float*){factors}, n ? {from_cpu} : 0, {end});"
        );
        let kernel = code.kernel("experts_sum", "row.cuh", &ROW_THREADS.to_string(), &body);
        let (sum, [rank, weights]) =
            (self.fused(kernel), [step.rank, step.weights].map(|view| Operand::Buffer(view.buffer)));
        let scales = step.scales.as_ref().map_or(Operand::Value(0), |scales| self.all.dense.place_vector(scales));
        let experts = PassExperts { layer: self.layer, experts, buffers, rank, weights, scales, to_cpu, sum };
        self.insert(Task::Experts(Box::new(experts)));
        Ok(())
    }
}

/// Room on the card for experts that pass through.
pub struct Staging {
    lease: Lease,
    /// Bytes of a group: a table of addresses, then its experts.
    group_bytes: usize,
    /// For each group, when it was last filled and last read.
    groups: Vec<[Event; 2]>,
    next: usize,
}

/// Room for a table with the most experts that a layer may have.
const TABLE: usize = 4096;

impl Staging {
    /// The least room, and the most that is of use in a pass of `tokens`.
    pub fn bytes(layers: &[Layer], tokens: usize) -> [usize; 2] {
        let most = |of: &dyn Fn(&Layer) -> usize| layers.iter().map(of).max().unwrap_or(0);
        let least = most(&|layer| 2 * (TABLE + layer.slot_bytes));
        // A short pass sends about half of its misses, and has fewer of them than tokens. A long one gains from being a
        // whole layer ahead.
        [least, least + most(&|layer| layer.slot_bytes * (tokens / 2).min(layer.count() * 5 / 4))]
    }

    pub fn new(lease: Lease, cache: &Cache) -> Result<Staging> {
        // Groups are large enough to fill the card, and small enough that a layer's first needs no long wait.
        const GROUP_BYTES: usize = 96 << 20;
        let (bytes, device) = (lease.range().len(), cache.link.stream().device());
        let least = Staging::bytes(&cache.layers, 0)[0] / 2;
        let count = (bytes / GROUP_BYTES.max(least)).max(2);
        let groups = (0..count).map(|_| Ok([device.event()?, device.event()?])).collect::<Result<_>>()?;
        Ok(Staging { lease, group_bytes: bytes / count / ALIGN * ALIGN, groups, next: 0 })
    }

    /// Sends `experts` of `layer` through the ring, and has `multiply` queued on each group's table.
    fn send(
        &mut self,
        frame: &Frame,
        cache: &mut Cache,
        layer: usize,
        experts: &[usize],
        multiply: &dyn Fn(u64) -> Result<()>,
    ) -> Result<()> {
        let (layer, link) = (&cache.layers[layer], &mut cache.link);
        let groups = experts.len().div_ceil((self.group_bytes - TABLE) / layer.slot_bytes);
        for group in experts.chunks(experts.len().div_ceil(groups.max(1)).max(1)) {
            let ([filled, read], start) =
                (&self.groups[self.next], self.lease.address() + (self.next * self.group_bytes) as u64);
            self.next = (self.next + 1) % self.groups.len();
            link.stream().wait_for(read)?;
            let mut table = vec![0u64; layer.count()];
            for (index, &expert) in group.iter().enumerate() {
                table[expert] = start + (TABLE + index * layer.slot_bytes) as u64;
                layer.send(link, expert, table[expert])?;
            }
            link.send(start, bytemuck::cast_slice(&table))?;
            link.stream().record(filled)?;
            frame.stream.wait_for(filled)?;
            multiply(start)?;
            frame.stream.record(read)?;
        }
        Ok(())
    }
}

impl PassExperts {
    /// `staging` is needed unless all experts are resident.
    pub fn run(
        &self,
        frame: &Frame,
        cache: &mut Cache,
        misses: &mut Misses,
        mut staging: Option<&mut Staging>,
    ) -> Result<()> {
        let [x, pairs, ids, factors, counts, scratch] = self.buffers.map(|buffer| frame.get(buffer));
        let biases = cache.layers[self.layer].biases.map_or([0; 3], |biases| biases.map(|biases| frame.get(biases)));
        let routing = Routing { tokens: frame.tokens, ids, factors, counts, scratch, biases, scales: frame.get(self.scales) };
        let multiply = |table: u64| Ok(self.experts.multiply(frame.stream, &routing, table, x, pairs)?);
        let rows = Launch::new([frame.tokens, 1, 1], ROW_THREADS);
        let (layer, mut absent) = (&cache.layers[self.layer], cache.absent(self.layer));
        let directory = frame.get(Operand::Dense(layer.directory));
        self.experts.route(frame.stream, &routing, frame.get(self.rank), frame.get(self.weights))?;

        let mut send = |cache: &mut Cache, experts: &[usize]| match &mut staging {
            Some(staging) => staging.send(frame, cache, self.layer, experts, &multiply),
            None => Ok(()),
        };
        if absent.is_empty() || !misses.shares_pass(frame.tokens) {
            multiply(directory)?;
            send(cache, &absent)?;
            return self.sum.launch(frame, rows, 0);
        }

        super::times(12);
        let (layer, places) = (layer.clone(), misses.mailbox.places);
        let (kept, bytes) = (frame.get(Operand::Mail(places.factors)), 4 * frame.tokens * layer.used);
        frame.stream.copy(frame.get(Operand::Mail(places.ids)), ids, bytes)?;
        frame.stream.copy(kept, factors, bytes)?;
        self.to_cpu.launch(frame, rows, 0)?;
        let routed = frame.stream.device().event()?;
        frame.stream.record(&routed)?;
        multiply(directory)?;
        // Until the routing is known, the link takes the experts that are likeliest to have many tokens.
        absent.sort_by(|&a, &b| cache.slots.score(layer.first + a).total_cmp(&cache.slots.score(layer.first + b)));
        let pinned = layer.stacks.iter().all(|stack| cache.link.pins().cover(&stack.data));
        let early = absent.len() * frame.tokens * layer.used / layer.count() / super::knob("EARLY", 256.0) as usize;
        send(cache, &absent.split_off(absent.len() - early.min(absent.len() / 4)))?;
        misses.pool.wake();
        routed.sync()?;
        super::times(13 + 4 * usize::from(frame.tokens > 500));

        let tokens = frame.tokens;
        let routes = misses.split_pass(&layer, pinned, frame.tokens, &mut absent);
        std::thread::scope(|scope| {
            // Queueing the copies takes a fifth as long as the link needs for them.
            if !routes.is_empty() {
                scope.spawn(|| misses.compute(&layer, tokens, &routes));
            }
            send(cache, &absent)?;
            super::times(14 + 4 * usize::from(frame.tokens > 500));
            Ok::<_, crate::runner::Error>(frame.stream.copy(factors, kept, bytes)?)
        })?;
        super::times(15 + 4 * usize::from(frame.tokens > 500));
        self.sum.launch(frame, rows, usize::from(!routes.is_empty()))
    }
}
