//! Empty slots that the card fills itself. A miss that it reads over PCIe goes into one, and is resident from then on.

use super::cache::Layer;
use super::slots::Slots;

/// The most that a layer has, as in its `Directory`.
pub const SPARES: usize = 8;

pub struct Spares {
    /// For each layer, its slots and the offsets that the card last heard of.
    lent: Vec<[Option<usize>; SPARES]>,
    told: Vec<[Option<usize>; SPARES]>,
}

impl Spares {
    pub fn new(layers: usize) -> Spares {
        Spares { lent: vec![[None; SPARES]; layers], told: vec![[None; SPARES]; layers] }
    }

    /// Gives each of `layers` its first `count` spares, as far as there are empty slots, and takes the others back.
    pub fn provide(&mut self, slots: &mut Slots, layers: &[Layer], count: usize) {
        slots.plan_spares(layers.iter().map(|layer| layer.first), count);
        let beyond = self.lent.iter_mut().flat_map(|lent| &mut lent[count..]);
        beyond.filter_map(Option::take).for_each(|slot| slots.take_back(slot));
        // In rounds, so that where there are too few, no layer has two while another has none.
        for index in 0..count {
            for (lent, layer) in self.lent.iter_mut().zip(layers) {
                lent[index] = lent[index].or_else(|| slots.lend(layer.first));
            }
        }
    }

    pub fn recall(&mut self, slots: &mut Slots) {
        self.lent.as_flattened_mut().iter_mut().filter_map(Option::take).for_each(|slot| slots.take_back(slot));
    }

    /// Notes what the card has put into a spare. Where that expert is on its way to another slot, it stays a spare.
    pub fn filled(&mut self, slots: &mut Slots, layer: usize, index: usize, expert: usize) -> bool {
        self.lent[layer][index].take_if(|slot| slots.adopt(*slot, expert)).is_some()
    }

    /// The spares that the card has yet to hear of: layer, index and offset.
    pub fn changes(&mut self, slots: &Slots) -> Vec<(usize, usize, Option<usize>)> {
        let pairs = self.lent.as_flattened().iter().zip(self.told.as_flattened_mut()).enumerate();
        let change = |(index, (lent, told)): (usize, (&Option<usize>, &mut Option<usize>))| {
            let offset = lent.map(|slot| slots.start_of(slot));
            (std::mem::replace(told, offset) != offset).then_some((index / SPARES, index % SPARES, offset))
        };
        pairs.filter_map(change).collect()
    }
}
