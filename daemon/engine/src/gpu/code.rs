//! Writes the source of fused kernels: expressions become the `Row` and `End` functors of `row.cuh`.
//!
//! All addresses are arguments, so layers of one shape share one kernel.

use std::fmt::Write;

use hearth_gpu::Source;
use hearth_plugin::Pairing;

use super::dense::Dense;
use super::frame::Operand;
use crate::plan::{Binary, End, Expr, Term, Vector};

/// One kernel's generated types, and the arguments that they read.
pub struct Code<'a> {
    dense: &'a mut Dense,
    widths: &'a [usize],
    /// The function that loads from buffers.
    load: &'static str,
    operands: Vec<Operand>,
    types: String,
    functors: usize,
    /// The functor being written: how it prefetches and warms, how it finds its norms, and how many it has for each token.
    prefetch: String,
    warm: String,
    prepare: String,
    norms: usize,
}

impl<'a> Code<'a> {
    /// `dependent` tells whether the kernel may start while its inputs are still being written.
    pub fn new(dense: &'a mut Dense, widths: &'a [usize], dependent: bool) -> Self {
        let load = if dependent { "load" } else { "load_settled" };
        let (types, prefetch, warm, prepare) = Default::default();
        Code { dense, widths, load, operands: vec![], types, functors: 0, prefetch, warm, prepare, norms: 0 }
    }

    /// An expression for the operand's value, a `u64`.
    pub fn argument(&mut self, operand: Operand) -> String {
        self.operands.push(operand);
        format!("a.p[{}]", self.operands.len() - 1)
    }

    /// An expression for the address of these weights.
    pub fn weights(&mut self, bytes: &bytes::Bytes) -> String {
        let operand = self.dense.place(bytes);
        self.argument(operand)
    }

    /// Adds a definition before the kernel.
    pub fn define(&mut self, text: &str) {
        _ = writeln!(self.types, "{text}");
    }

    /// An expression that makes the `Row`.
    pub fn row(&mut self, expr: &Expr) -> String {
        let lanes = if in_fours(expr, self.widths) { "4" } else { "1" };
        let value = self.value(expr, "c", lanes);
        let (width, norms, prepare) = (expr.width, std::mem::take(&mut self.norms), std::mem::take(&mut self.prepare));
        self.functor(&format!(
            "static constexpr int WIDTH = {width}, N = {lanes}, NORMS = {norms};
    float* inverse;
    int first;
    template <int THREADS> DEVICE void prepare(float* shared, int from, int tokens) {{
        inverse = shared, first = from;{prepare}
    }}
    DEVICE Floats<N> operator()(int t, int c) const {{ return {value}; }}"
        ))
    }

    /// An expression that makes the `End`.
    pub fn end(&mut self, end: &End) -> String {
        let lanes = if in_fours(&end.value, self.widths) { 4 } else { 1 };
        let (value, out) = (self.value(&end.value, "c", "M"), self.argument(Operand::Buffer(end.out)));
        let width = end.value.width;
        self.functor(&format!(
            "static constexpr int N = {lanes};
    template <int M> DEVICE void operator()(int t, int c, Floats<M> result) const {{
        if constexpr (M <= N) {{
            store_floats((float*){out} + (i64)t * {width} + c, {value});
        }} else {{
            UNROLL for (int i = 0; i < M; i++) if (c + i < {width}) (*this)(t, c + i, Floats<1>{{result[i]}});
        }}
    }}"
        ))
    }

    fn functor(&mut self, members: &str) -> String {
        let (name, prefetch) = (format!("Fused{}", self.functors), std::mem::take(&mut self.prefetch));
        let warm = std::mem::take(&mut self.warm);
        self.functors += 1;
        _ = writeln!(
            self.types,
            "struct {name} {{\n    const Args& a;\n    DEVICE void prefetch() const {{{prefetch} }}\n    \
             DEVICE void warm(int t, int c) const {{{warm} }}\n    {members}\n}};"
        );
        format!("{name}{{a}}")
    }

    /// The definitions of `Args` and the functors, and the operands that go into `Args`.
    pub fn finish(self) -> (String, Vec<Operand>) {
        let count = self.operands.len();
        (format!("#include \"row_terms.cuh\"\nstruct Args {{ u64 p[{count}]; }};\n{}", self.types), self.operands)
    }

    /// A kernel `name(Args a, int n)` with this body, where `n` is the number of tokens.
    pub fn kernel(self, name: &str, header: &str, bounds: &str, body: &str) -> (Source, Vec<Operand>) {
        let (types, operands) = self.finish();
        let text = format!("#include \"{header}\"\n{types}KERNEL({bounds}) {name}(Args a, int n) {{\n{body}\n}}\n");
        (Source::new(name, text), operands)
    }

    /// An expression for the address of a vector, which the next functor prefetches.
    pub fn constant(&mut self, vector: &Vector) -> String {
        let operand = self.dense.place_vector(vector);
        let address = self.argument(operand);
        _ = write!(self.prefetch, " prefetch_floats({address}, {});", vector.len());
        address
    }

    /// An expression for some values of `expr`, all of which the function `find` computes beforehand from `inner`.
    fn prepared(&mut self, expr: &Expr, find: &str, settings: &str, inner: &str, [column, lanes]: [&str; 2]) -> String {
        let place = self.norms;
        self.norms += expr.width;
        _ = write!(
            self.prepare,
            "\n        {find}(inverse + {place}, tokens, {settings}[&](int i, int c) {{ \
             const int t = first + i; return {inner}; }});"
        );
        format!("prepared<{lanes}>(inverse + (t - first) * NORMS + {place} + {column})")
    }

    /// An expression for `lanes` values of token `t` from `column` on.
    fn value(&mut self, expr: &Expr, column: &str, lanes: &str) -> String {
        match &expr.term {
            Term::Load { buffer, start } => {
                let (address, stride) = (self.argument(Operand::Buffer(*buffer)), self.widths[*buffer]);
                _ = write!(self.warm, " ::warm({address}, t * {stride} + {start} + min(c, {}));", expr.width - 1);
                format!("{}<{lanes}>({address}, (i64)t * {stride} + {start} + {column})", self.load)
            }
            Term::Result => "result".into(),
            Term::Constant(vector) => format!("load_settled<{lanes}>({}, {column})", self.constant(vector)),
            Term::RmsNorm { x, size, epsilon, weight } => {
                let inner = self.value(x, "c", lanes);
                let (place, width, epsilon) = (self.norms, expr.width, float(*epsilon));
                self.norms += width / size;
                _ = write!(
                    self.prepare,
                    "\n        find_norms<THREADS, {width}, {size}, {lanes}, NORMS>(inverse + {place}, tokens, {epsilon}, \
                     [&](int i, int c) {{ const int t = first + i; return {inner}; }});"
                );
                let weight = weight
                    .as_ref()
                    .map(|weight| format!(" * load_settled<{lanes}>({}, c % {size}u)", self.constant(weight)));
                let inverse = format!("inverse[(t - first) * NORMS + {place} + c / {size}u]");
                format!("[&](int c) {{ return {inner} * {inverse}{}; }}({column})", weight.unwrap_or_default())
            }
            Term::Slice { x, start, len, period } => {
                self.value(x, &format!("({column} / {len}u * {period} + {start} + {column} % {len}u)"), lanes)
            }
            Term::Apply { x, function } => format!("apply<Function::{function:?}>({})", self.value(x, column, lanes)),
            Term::Scale { x, factor } => format!("({} * {})", self.value(x, column, lanes), float(*factor)),
            Term::Binary { a, b, op } => {
                let (left, sign) = (self.value(a, column, lanes), if *op == Binary::Add { '+' } else { '*' });
                match a.width / b.width {
                    1 => format!("({left} {sign} {})", self.value(b, column, lanes)),
                    run => format!("({left} {sign} {}[0])", self.value(b, &format!("({column} / {run}u)"), "1")),
                }
            }
            Term::Offset { x, amount } => format!("({} + {})", self.value(x, column, lanes), float(*amount)),
            Term::Clamp { x, low, high } => {
                format!("clamp({}, {}, {})", self.value(x, column, lanes), float(*low), float(*high))
            }
            Term::Repeat { x, count, len } => {
                self.value(x, &format!("({column} / {}u * {len} + {column} % {len}u)", count * len), lanes)
            }
            Term::Sum { x, count, len: 1 } => {
                let own = if count % 4 == 0 && in_fours(x, self.widths) { "4" } else { "1" };
                let (find, inner) =
                    (format!("find_sums<THREADS, {}, {count}, {own}, NORMS>", expr.width), self.value(x, "c", own));
                self.prepared(expr, &find, "", &inner, [column, lanes])
            }
            Term::Sum { x, count, len } => {
                format!("sum_runs<{count}, {len}>({column}, [&](int c) {{ return {}; }})", self.value(x, "c", lanes))
            }
            Term::Sinkhorn { x, with } => {
                let (find, inner) = (format!("find_balanced<{}, NORMS>", with.size), self.value(x, "c", "1"));
                self.prepared(
                    expr,
                    &find,
                    &format!("{}, {}, ", with.iterations, float(with.epsilon)),
                    &inner,
                    [column, lanes],
                )
            }
            Term::Rope { x, head_size, pairing, frequencies, amplitude, lag } => format!(
                "rope<{lanes}, {head_size}, {}, {}>({column}, ((const Token*){})[t].position - {lag}, {}, {}, \
                 [&](int c) {{ return {}; }})",
                frequencies.len(),
                *pairing == Pairing::Halves,
                self.argument(Operand::Tokens),
                self.constant(frequencies),
                float(*amplitude),
                self.value(x, "c", lanes),
            ),
        }
    }
}

/// Exactly this value, whatever it is.
fn float(value: f32) -> String {
    format!("__uint_as_float({:#x}u)", value.to_bits())
}

/// Whether columns can be computed four at a time, with aligned loads.
fn in_fours(expr: &Expr, widths: &[usize]) -> bool {
    let (numbers, operands) = match &expr.term {
        Term::Load { buffer, start } => (vec![*start, widths[*buffer]], vec![]),
        Term::RmsNorm { x, size, .. } => (vec![*size], vec![&**x]),
        Term::Slice { x, start, len, period } => (vec![*start, *len, *period], vec![&**x]),
        Term::Rope { x, head_size, frequencies, .. } => (vec![*head_size, frequencies.len()], vec![&**x]),
        Term::Sum { len: 1, .. } | Term::Sinkhorn { .. } => (vec![], vec![]),
        Term::Repeat { x, len, .. } | Term::Sum { x, len, .. } => (vec![*len], vec![&**x]),
        Term::Binary { a, b, .. } if a.width != b.width => (vec![a.width / b.width], vec![&**a]),
        _ => (vec![], expr.operands()),
    };
    numbers.iter().chain([&expr.width]).all(|number| number % 4 == 0) && operands.iter().all(|x| in_fours(x, widths))
}
