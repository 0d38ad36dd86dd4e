//! Products and experts for a reading pass.
//!
//! In a long pass all experts that are not resident are sent to the card. In a short one the host first looks at the
//! routing: unused experts stay where they are, and the CPU takes those with few tokens.

use std::panic::resume_unwind;
use std::thread::{Scope, ScopedJoinHandle};

use hearth_gpu::{Experts, ExpertsShape, Gemm, Launch, Routing};
use hearth_quant::Matrix;

use super::cache::Cache;
use super::frame::{Frame, Fused, Operand};
use super::lower::{ROW_THREADS, Task, Writer};
use super::lower_few::group_of;
use super::mailbox::Mailbox;
use super::misses::Misses;
use super::staging::Staging;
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
    units: Operand,
    /// Hands the host the input and the routing. It is a kernel, since the copy engines are busy with experts.
    to_cpu: Fused,
    /// Waits for the answer whose ticket is its `n`.
    wait: Fused,
    /// Its `n` tells whether the CPU has a share.
    sum: Fused,
}

impl Writer<'_, '_> {
    pub fn pass_products(&mut self, x: &Expr, products: &[(Matrix, End)]) -> Result<()> {
        let (width, (x, units)) = (x.width, self.halves_in_units(x));
        for (matrix, end) in products {
            let (shape, groups) = group_of(matrix, width)?;
            let (epilogue, operands) = self.epilogue(end, units);
            let gemm = Gemm::grouped(self.all.device.info(), shape, groups, &epilogue)?;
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
        let (x, units) = self.halves_in_units(&step.x);
        let shape = ExpertsShape {
            count,
            used,
            width,
            hidden: step.gate.rows,
            mixing: step.mixing,
            activation: step.activation,
            biased: step.gate.biases.is_some(),
            in_units: units.is_some(),
            formats: [step.gate.format, step.up.format, step.down.format],
            offsets: self.all.layers[self.layer].offsets,
            rank: self.columns(step.rank),
            weights: self.columns(step.weights),
        };
        let experts = std::rc::Rc::new(Experts::new(self.all.device.info(), shape)?);
        self.needs(experts.sources());
        let sizer = experts.clone();
        let buffers @ [_, pairs, ids, factors, ..] = [
            x,
            self.temporary(move |tokens, _| 4 * width * used * tokens),
            self.temporary(move |tokens, _| 4 * used * tokens),
            self.temporary(move |tokens, _| 4 * used * tokens),
            self.temporary(move |_, _| 4 * count),
            self.temporary(move |tokens, _| sizer.scratch_bytes(tokens)),
        ];
        let places = Mailbox::places(&self.all.layers);
        let (kept, threads) = (Operand::Mail(places.factors), ROW_THREADS.to_string());

        let mut code = self.code();
        let mut body =
            format!("store_rows({}, (float*){});", code.row(&step.x), code.argument(Operand::Mail(places.to_cpu)));
        for [to, from] in [[Operand::Mail(places.ids), ids], [kept, factors]].map(|pair| pair.map(|o| code.argument(o)))
        {
            body += &format!("\ncopy_words<{used}>({to}, {from});");
        }
        let kernel = code.kernel("experts_to_cpu", "row.cuh", &threads, &body);
        let to_cpu = self.fused(kernel);

        let answer = Operand::Mail(places.answer(self.layer));
        let mut code = self.code();
        let body = format!("await((Answer*){}, n, PATIENCE_NS);", code.argument(answer));
        let kernel = code.kernel("experts_wait", "mail.cuh", "1", &body);
        let wait = self.fused(kernel);

        let mut code = self.code();
        let [pairs, factors, kept, from_cpu] =
            [pairs, factors, kept, Operand::Mail(places.from_cpu)].map(|o| code.argument(o));
        let end = code.end(&step.end);
        let body = format!(
            "sum_pairs<{width}, {used}>({pairs}, (const float*)(n ? {kept} : {factors}), n ? {from_cpu} : 0, {end});"
        );
        let kernel = code.kernel("experts_sum", "row.cuh", &threads, &body);
        let (sum, [rank, weights]) =
            (self.fused(kernel), [step.rank, step.weights].map(|view| Operand::Buffer(view.buffer)));
        let scales = step.scales.as_ref().map_or(Operand::Value(0), |scales| self.all.dense.place_vector(scales));
        let (layer, units) = (self.layer, units.unwrap_or(Operand::Value(0)));
        let experts = PassExperts { layer, experts, buffers, rank, weights, scales, units, to_cpu, wait, sum };
        self.insert(Task::Experts(Box::new(experts)));
        Ok(())
    }
}

/// The CPU's part in a short pass. It works on a thread of its own, while this one queues copies and the next layer.
pub struct Helper<'scope, 'env> {
    pub scope: &'scope Scope<'scope, 'env>,
    /// The misses are here, or else with the thread.
    pub idle: Option<&'scope mut Misses>,
    pub busy: Option<ScopedJoinHandle<'scope, &'scope mut Misses>>,
    /// Marks its answers, where kernels may wait for them.
    pub ticket: Option<u32>,
}

impl<'scope> Helper<'scope, '_> {
    fn finish(&mut self) -> &'scope mut Misses {
        let joined = self.busy.take().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
        joined.or_else(|| self.idle.take()).expect("the misses are in one of two places")
    }
}

impl PassExperts {
    /// `staging` is needed unless all experts are resident. Without a `helper` all others are sent, used or not.
    pub fn run(
        &self,
        frame: &Frame,
        cache: &mut Cache,
        helper: Option<&mut Helper>,
        mut staging: Option<&mut Staging>,
    ) -> Result<()> {
        let [x, pairs, ids, factors, counts, scratch] = self.buffers.map(|buffer| frame.get(buffer));
        let biases = cache.layers[self.layer].biases.map_or([0; 3], |biases| biases.map(|biases| frame.get(biases)));
        let [scales, units] = [self.scales, self.units].map(|operand| frame.get(operand));
        let routing = Routing { tokens: frame.tokens, ids, factors, counts, scratch, biases, scales, units };
        let multiply = |table: u64| Ok(self.experts.multiply(frame.stream, &routing, table, x, pairs)?);
        let rows = Launch::new([frame.tokens, 1, 1], ROW_THREADS);
        let (layer, mut absent) = (&cache.layers[self.layer], cache.absent(self.layer));
        let directory = frame.get(Operand::Dense(layer.directory));
        self.experts.route(frame.stream, &routing, frame.get(self.rank), frame.get(self.weights))?;

        let mut send = |cache: &mut Cache, experts: &[usize]| match &mut staging {
            Some(staging) => staging.send(frame, cache, self.layer, experts, &multiply),
            None => Ok(()),
        };
        let Some(helper) = helper.filter(|_| !absent.is_empty()) else {
            multiply(directory)?;
            send(cache, &absent)?;
            return self.sum.launch(frame, rows, 0);
        };

        let (index, layer, tokens, routed) = (self.layer, layer.clone(), frame.tokens, frame.stream.device().event()?);
        self.to_cpu.launch(frame, rows, 0)?;
        frame.stream.record(&routed)?;
        multiply(directory)?;
        let misses = helper.finish();
        misses.pool.wake();
        routed.sync()?;

        let (routes, ticket) = (misses.split_pass(&layer, cache.link.pins(), tokens, &mut absent), helper.ticket);
        let shared = !routes.is_empty();
        // The workers do one thing at a time, and the link must not wait for them.
        if absent.iter().any(|&expert| !layer.is_pinned(cache.link.pins(), expert)) {
            send(cache, &std::mem::take(&mut absent))?;
        }
        helper.busy = Some(helper.scope.spawn(move || {
            if shared {
                misses.compute(&layer, tokens, &routes);
            }
            ticket.inspect(|&ticket| misses.mailbox.answer(index, ticket));
            misses
        }));
        send(cache, &absent)?;
        match ticket {
            Some(ticket) => self.wait.launch(frame, Launch::new([1; 3], 1), ticket as usize)?,
            None => helper.idle = Some(helper.finish()),
        }
        self.sum.launch(frame, rows, shared.into())
    }
}
