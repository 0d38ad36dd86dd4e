//! A step's result.

/// Logits that share a maximum.
pub const RUN: usize = 256;

/// Rows of logits, in the order of the parts' outputs.
#[derive(Clone, Copy)]
pub struct Logits<'a> {
    pub(crate) vocabulary: usize,
    pub(crate) values: &'a [f32],
    pub(crate) maxima: &'a [f32],
}

/// The logits after one token.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    /// One for each token of the vocabulary.
    pub values: &'a [f32],
    /// The largest of each [`RUN`] values, or NaN where one of them is. With them a sampler reads few of the values.
    pub maxima: &'a [f32],
}

impl<'a> Logits<'a> {
    /// The row of the step's `index`th output.
    pub fn row(&self, index: usize) -> Row<'a> {
        let runs = self.vocabulary.div_ceil(RUN);
        Row {
            values: &self.values[index * self.vocabulary..][..self.vocabulary],
            maxima: &self.maxima[index * runs..][..runs],
        }
    }
}

impl Row<'_> {
    /// A token with the largest logit.
    pub fn best(&self) -> u32 {
        let first = best(self.maxima) * RUN;
        (first + best(&self.values[first..self.values.len().min(first + RUN)])) as u32
    }
}

/// A draft block's candidates for the next token: all tokens on the CPU, and on a card up to 4,096, of which the likeliest
/// token is nearly always one.
#[derive(Clone, Copy)]
pub struct Shortlist<'a> {
    /// Each one's logit. Where all tokens are candidates, they are in order.
    pub logits: &'a [f32],
    pub(crate) tokens: Option<&'a [u32]>,
}

impl Shortlist<'_> {
    /// A candidate with the largest logit.
    pub fn best(&self) -> u32 {
        let index = best(self.logits);
        self.tokens.map_or(index as u32, |tokens| tokens[index])
    }

    /// How far its logit leads the next one's.
    pub fn lead(&self) -> f32 {
        let (before, rest) = self.logits.split_at(best(self.logits));
        // The maximum of no values is NaN, which `max` passes over.
        rest[0] - maximum(before).max(maximum(&rest[1..]))
    }
}

fn best(values: &[f32]) -> usize {
    let largest = maximum(values);
    values.iter().position(|&value| value == largest).unwrap_or(0)
}

/// The largest of some values, or NaN where one of them is.
pub(crate) fn maximum(values: &[f32]) -> f32 {
    // As ordered integers the values are compared by vector instructions, which `f32::max` prevents.
    let flip = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
    let key = |value: &f32| if value.is_nan() { i32::MAX } else { flip(value.to_bits() as i32) };
    f32::from_bits(flip(values.iter().map(key).fold(i32::MIN, i32::max)) as u32)
}
