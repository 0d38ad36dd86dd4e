//! Rows that depend on token ids alone. The host reads them from the file's mapping, whichever device needs them.

use hearth_cpu::Pool;
use hearth_models::Gguf;
use hearth_plugin::{Ngrams, Op};
use hearth_quant::{Matrix, Stack};

use super::check::ensure;
use super::weights;

const LONGEST_NGRAM: usize = 8;
/// Rows for a card pass through pinned memory.
const WIDEST: usize = 3 << 12;

/// A table, and how it is read.
#[derive(Clone)]
pub enum Lookup {
    /// See [`Op::LookUp`].
    Ngrams(Matrix, Ngrams),
    /// See [`Op::Tally`].
    Tally(Matrix, usize),
}

impl Lookup {
    /// Checks that the op reads only what the table has, in a model of `vocabulary` tokens.
    pub(super) fn new(file: &Gguf, op: &Op, vocabulary: usize) -> Result<Lookup, String> {
        let (Op::LookUp { table, .. } | Op::Tally { table, .. }) = op else { unreachable!("not an op on token ids") };
        let Stack { format, cols, rows, data, .. } = weights::rows(file, table)?;
        let (name, table) = (&table.tensor, Matrix { format, cols, rows, data });
        let lookup = match op {
            Op::LookUp { with, .. } => {
                let longest = with.multipliers.len();
                ensure!((1..=LONGEST_NGRAM).contains(&longest), "n-grams of {longest} tokens are not supported");
                for hash in &with.hashes {
                    let fits = hash.tokens <= longest && !hash.rows.is_empty() && hash.rows.end <= rows as u64;
                    ensure!(fits, "{name:?} has {rows} rows, which do not fit {hash:?}");
                }
                Lookup::Ngrams(table, with.clone())
            }
            &Op::Tally { count, .. } => {
                ensure!(rows == vocabulary, "{name:?} has {rows} rows for {vocabulary} tokens");
                let mut row = vec![0.0; cols];
                for token in 0..rows {
                    format.decode(table.row(token), &mut row);
                    let stray = row.iter().find(|number| !(0.0..count as f32).contains(number));
                    ensure!(stray.is_none(), "{name:?} lists {row:?} for token {token}, and must stay below {count}");
                }
                Lookup::Tally(table, count)
            }
            _ => unreachable!("as above"),
        };
        ensure!((1..=WIDEST).contains(&lookup.width()), "{name:?} gives {} values for a token", lookup.width());
        Ok(lookup)
    }

    /// Values for a token.
    pub fn width(&self) -> usize {
        match self {
            Lookup::Ngrams(table, with) => table.cols * with.hashes.len(),
            Lookup::Tally(_, count) => *count,
        }
    }

    /// Bytes of a sequence's last ids.
    pub fn history_bytes(&self) -> usize {
        match self {
            Lookup::Ngrams(_, with) => 4 * (with.multipliers.len() - 1),
            Lookup::Tally(..) => 0,
        }
    }

    /// Makes a row for each of `ids`, which follow `start` tokens, and advances their `history` unless they are
    /// `tentative`.
    pub fn fill(&self, pool: &Pool, ids: &[u32], start: usize, tentative: bool, history: &mut [u32], out: &mut [f32]) {
        match self {
            Lookup::Tally(table, count) => pool.rows(out, *count, &|token, out| {
                out.fill(0.0);
                hearth_cpu::with_scratch(table.cols, |row| {
                    table.format.decode(table.row(ids[token] as usize), row);
                    row.iter().for_each(|&number| out[number as usize] += 1.0);
                });
            }),
            Lookup::Ngrams(table, with) => {
                if start == 0 {
                    history.fill(with.boundary);
                }
                let all = [&*history, ids].concat();
                if !tentative {
                    history.copy_from_slice(&all[ids.len()..]);
                }
                let rows: Vec<_> = all.windows(with.multipliers.len()).flat_map(|ngram| rows_of(with, ngram)).collect();
                // Each row may have to come from the disk, so all are asked for before the first is read.
                pool.run(rows.len(), &|index| crate::paging::want(table.row(rows[index])));
                pool.rows(out, table.cols, &|index, out| table.format.decode(table.row(rows[index]), out));
            }
        }
    }
}

/// The rows for the last of these ids.
fn rows_of(with: &Ngrams, ngram: &[u32]) -> impl Iterator<Item = usize> {
    let (mut hashes, mut cut) = ([0; LONGEST_NGRAM + 1], false);
    for (age, (&id, multiplier)) in ngram.iter().rev().zip(&with.multipliers).enumerate() {
        cut |= age > 0 && id == with.boundary;
        hashes[age + 1] = hashes[age] ^ u64::from(if cut { with.boundary } else { id }).wrapping_mul(*multiplier);
    }
    with.hashes
        .iter()
        .map(move |hash| (hash.rows.start + hashes[hash.tokens] % (hash.rows.end - hash.rows.start)) as usize)
}
