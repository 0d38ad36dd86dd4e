//! Times a step's launches by the card's own clock. A stamp is a kernel of one thread that lets its neighbours overlap as
//! they otherwise would, and works inside a graph.

use std::cell::RefCell;

use hearth_gpu::{Buffer, Kernel, Launch, Source, Stream};

use crate::plan::Cost;
use crate::runner::Result;

const SOURCE: &str = "KERNEL(1) stamp(u64* time) { dependent_release(), dependent_wait(), *time = nanoseconds(); }";

pub struct Stamps {
    kernel: Kernel,
    times: Buffer,
    /// The work before each stamp.
    costs: RefCell<Vec<Cost>>,
}

impl Stamps {
    pub fn new(stream: &Stream, most: usize) -> Result<Stamps> {
        let kernel = stream.device().compile(&[Source::new("stamp", SOURCE)])?.remove(0);
        Ok(Stamps { kernel, times: stream.device().alloc(8 * most)?, costs: RefCell::default() })
    }

    pub fn after(&self, stream: &Stream, cost: Cost) -> Result<()> {
        let mut costs = self.costs.borrow_mut();
        if 8 * costs.len() < self.times.bytes() {
            // The first stamp also keeps later kernels from starting before the step's description is there.
            let launch = Launch { dependent: !costs.is_empty(), ..Launch::new([1; 3], 1) };
            stream.launch(&self.kernel, launch, &[&(self.times.address() + 8 * costs.len() as u64)])?;
            costs.push(cost);
        }
        Ok(())
    }

    /// The work between each two stamps, and its seconds.
    pub fn read(self, stream: &Stream) -> Result<Vec<(Cost, f64)>> {
        let costs = self.costs.into_inner();
        let times: Vec<u64> = stream.read_vec(self.times.address(), costs.len())?;
        Ok(costs
            .into_iter()
            .skip(1)
            .zip(times.windows(2).map(|pair| pair[1].saturating_sub(pair[0]) as f64 / 1e9))
            .collect())
    }
}
