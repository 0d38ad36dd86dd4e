//! How large values can get, whatever the tokens. Rows that are sure to fit in f16 need no check on their way there.

use hearth_quant::Function;

use super::{Binary, Expr, Plan, Step, Term};

/// For each buffer of a plan, a magnitude that none of its values exceeds.
pub struct Bounds(Vec<f32>);

impl Plan {
    /// They follow from norms and gates. Nothing is known of a product's result.
    pub fn bounds(&self) -> Bounds {
        let mut bounds = Bounds(vec![f32::INFINITY; self.widths.len()]);
        for step in &self.steps {
            match step {
                Step::Store { value, out } => bounds.0[*out] = bounds.of(value),
                Step::Products { products, .. } => {
                    products.iter().for_each(|(_, end)| bounds.0[end.out] = bounds.of(&end.value));
                }
                _ => {}
            }
        }
        bounds
    }
}

impl Bounds {
    /// The bound on an expression: infinite or NaN where there is none.
    pub fn of(&self, expr: &Expr) -> f32 {
        let largest = |values: &[f32]| values.iter().fold(0.0, |most, value| value.abs().max(most));
        match &expr.term {
            Term::Load { buffer, .. } => self.0[*buffer],
            Term::Constant(values) => largest(values),
            Term::RmsNorm { size, weight, .. } => (*size as f32).sqrt() * weight.as_deref().map_or(1.0, largest),
            Term::Apply { function: Function::Sigmoid, .. } => 1.0,
            Term::Scale { x, factor } => self.of(x) * factor.abs(),
            Term::Sum { x, count, .. } => self.of(x) * *count as f32,
            Term::Binary { a, b, op: Binary::Mul } => self.of(a) * self.of(b),
            _ => f32::INFINITY,
        }
    }
}
