//! Puts a placed model on the card.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hearth_cpu::Pool;
use hearth_models::Gguf;

use super::arena::{ALIGN, Arena};
use super::cache::{Cache, Layer};
use super::card::Card;
use super::delivery::Delivery;
use super::frame::Bases;
use super::link::Link;
use super::lookups::Lookups;
use super::lower::Program;
use super::lower_head::Outlet;
use super::mailbox::Mailbox;
use super::misses::Misses;
use super::model::Model;
use super::pins::Pins;
use super::place::{LONGEST_PASS, Placed};
use super::porter::Porter;
use super::slots::Slots;
use super::spares::SPARES;
use crate::runner::{FEW, Result};

/// Beside a model that fits whole, the state of this many full contexts may stay on the card. The rest is left to others.
const CONTEXTS: usize = 2;
/// Snapshots for each of those.
const SNAPSHOTS: usize = 8;

impl Model {
    /// Dense weights are uploaded now, and so are the experts if all of them fit. `context` is lowered to what fits.
    pub fn load(
        card: &Arc<Card>,
        pool: &Arc<Pool>,
        file: Option<&Gguf>,
        placed: Placed,
        vocabulary: usize,
        context: &mut usize,
    ) -> Result<Model> {
        let (device, options, layers) = (&card.device, &card.options, &placed.lowering.layers);
        let sizes: Vec<usize> = layers.iter().flat_map(|layer| vec![layer.slot_bytes; layer.count()]).collect();
        let experts: usize = sizes.iter().sum();
        let dense = card.alloc(placed.lowering.dense.bytes)?;

        let paged = options.unified_memory || layers.iter().any(|layer| layer.paged);
        let available = card.available_beside_pins(if paged { 0 } else { experts })?;
        let ample = placed.room_for(CONTEXTS * *context, LONGEST_PASS.min(*context))
            + CONTEXTS * SNAPSHOTS * placed.pass.state[1];
        let room = available.min(experts + ample) / ALIGN * ALIGN;
        *context = placed.context_in(room).min(*context);
        // A fixed placement lends nothing, so it keeps what the context does not need.
        let for_experts =
            if options.fixed_placement { room.saturating_sub(placed.room_for(*context, 256)) } else { room };
        let most = options.resident_percent.map_or(sizes.len(), |percent| sizes.len() * usize::from(percent) / 100);
        let slots = Slots::new(&sizes, for_experts, most);
        let floor = if options.fixed_placement { for_experts.min(experts).next_multiple_of(ALIGN) } else { 0 };
        let arena = Arena::new(card.alloc(room)?, floor, Porter::new(device)?);

        let patches = sizes.len() + (4 + SPARES) * layers.len();
        let description = dense.address() + placed.description as u64;
        let delivery = Delivery::new(device, description, placed.input, LONGEST_PASS, patches)?;
        device.compile(delivery.sources())?;

        let mut link = Link::new(device, Arc::new(Pins::start(device, &[], &[], 0)), pool.clone())?;
        let link_time = link.measure(arena.address(0), room)?;
        link.stream().fill(dense.address(), 0, dense.bytes())?;
        for (offset, bytes) in &placed.lowering.dense.contents {
            link.send(dense.address() + *offset as u64, bytes)?;
            if paged {
                crate::paging::release(bytes);
            }
        }
        let (stream, mailbox) = (device.stream()?, Mailbox::new(device, layers)?);
        link.stream().sync()?;
        let admit = || {
            let arrived = device.event()?;
            link.send(arena.address(0), &[0; ALIGN])?;
            link.stream().record(&arrived)?;
            Ok(arrived.is_done().map(drop)?)
        };
        let flags = !options.host_driven && !card.flags_failed.load(Relaxed) && mailbox.probe(&stream, admit)?;
        let mut cache = Cache::new(link, layers.clone(), slots, arena, dense.address(), options.fixed_placement);
        cache.fill(if cache.slots.all_fit() || options.fixed_placement { usize::MAX } else { 0 })?;
        // Where experts never have to leave the card, their RAM is better left to the system. So it is where the file
        // is larger than RAM: pins would hold a fixed part of it, at the hot experts' expense.
        if let Some(file) = file.filter(|_| !paged && (!cache.slots.all_fit() || room < experts + ample)) {
            let wanted: Vec<&[u8]> =
                layers.iter().flat_map(|layer: &Layer| &layer.stacks).map(|stack| &*stack.data).collect();
            cache.link.set_pins(card.pins(file, &wanted));
        }

        let lookups = Lookups::new(device, &placed.pass.lookups)?;
        let Placed { few, pass, guess, buffers, .. } = placed;
        let buffers = few.each_ref().map(|programs| addresses(programs, buffers, dense.address()));
        let outlet = Outlet::new(device, vocabulary)?;
        let (mail, looked) = (mailbox.address(), lookups.address());
        let bases = Bases { dense: dense.address(), mail, looked, outlet: outlet.address(), ..Bases::default() };
        let guesser = guess.map(|it| it.load(&stream, bases, description, patches)).transpose()?;
        Ok(Model {
            bases,
            outlet,
            lookups,
            misses: Misses::new(mailbox, pool.clone(), link_time, options.fixed_placement),
            answered: device.event()?,
            graphs: Default::default(),
            keeping: Default::default(),
            gathered: Default::default(),
            stamps: None,
            ticket: 0,
            card: card.clone(),
            stream,
            cache,
            delivery,
            guesser,
            few,
            pass,
            buffers,
            flags,
            flags_work: flags,
            dense,
        })
    }
}

/// The addresses of the buffers of a body and a head, which begin at these offsets in the dense allocation.
pub fn addresses(programs: &[Program; 2], starts: [usize; 2], dense: u64) -> [Vec<u64>; 2] {
    let offsets =
        |index: usize| programs[index].layout(FEW, FEW).0.into_iter().map(move |offset| starts[index] + offset);
    let mut buffers = [0, 1].map(|index| Vec::from_iter(offsets(index).map(|offset| dense + offset as u64)));
    buffers[1][programs[1].input] = buffers[0][programs[0].output];
    buffers
}
