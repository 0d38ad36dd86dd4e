//! The choices that a kernel's caller makes, on any device, each with its plain definition.

/// A function of one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    /// `1 / (1 + e⁻ˣ)`.
    Sigmoid,
    /// `x · σ(x)`.
    Silu,
    /// GELU by its tanh approximation.
    Gelu,
    /// GELU by its sigmoid approximation, `x · σ(1.702 x)`.
    QuickGelu,
    /// `ln(1 + eˣ)`.
    Softplus,
    /// The hyperbolic tangent.
    Tanh,
    /// `eˣ`.
    Exp,
    /// `|x|`.
    Abs,
    /// `√|x|`, with the sign of `x`.
    Root,
}

impl Function {
    /// Every function.
    pub const ALL: [Function; 9] = [
        Self::Sigmoid,
        Self::Silu,
        Self::Gelu,
        Self::QuickGelu,
        Self::Softplus,
        Self::Tanh,
        Self::Exp,
        Self::Abs,
        Self::Root,
    ];

    /// Its value at `x`.
    pub fn of(self, x: f32) -> f32 {
        let x = f64::from(x);
        (match self {
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Self::Silu => x / (1.0 + (-x).exp()),
            Self::Gelu => 0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x * x * x)).tanh()),
            Self::QuickGelu => x / (1.0 + (-1.702 * x).exp()),
            Self::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
            Self::Tanh => x.tanh(),
            Self::Exp => x.exp(),
            Self::Abs => x.abs(),
            Self::Root => x.abs().sqrt().copysign(x),
        }) as f32
    }
}

/// How an expert's gate and up become its hidden value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Activation {
    /// The function on the gate.
    pub function: Function,
    /// Holds the gate to at most this, and up to within ± this.
    pub limit: Option<f32>,
    /// Added to up, after the limit.
    pub up_offset: f32,
}

impl Activation {
    /// The hidden value.
    pub fn of(self, gate: f32, up: f32) -> f32 {
        let limit = self.limit.unwrap_or(f32::INFINITY);
        self.function.of(gate.clamp(f32::NEG_INFINITY, limit)) * (up.clamp(-limit, limit) + self.up_offset)
    }
}

impl From<Function> for Activation {
    fn from(function: Function) -> Activation {
        Activation { function, limit: None, up_offset: 0.0 }
    }
}

/// How the chosen experts' weights become factors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mixing {
    /// A softmax over the chosen ones.
    Softmax,
    /// Divided by their sum.
    Normalized,
    /// As they are.
    Plain,
}

/// One expert's work for one token.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Route {
    /// The token's row, in the input and the output.
    pub token: u32,
    /// The expert's place in its stack.
    pub expert: u32,
    /// The factor on its result.
    pub factor: f32,
}

/// The shape and the options of softmax attention. Query head `h` reads key head `h / (heads / kv_heads)`.
#[derive(Clone, Copy, Debug)]
pub struct Heads<'a> {
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Values in a head.
    pub size: usize,
    /// The factor on the scores.
    pub scale: f32,
    /// How many tokens a query sees, itself included, where not all.
    pub window: Option<usize>,
    /// For each query head, an unscaled score that joins the softmax and has no value.
    pub sinks: Option<&'a [f32]>,
}

/// The shape of the gated delta rule. Value head `h` reads key head `h % key_heads`.
#[derive(Clone, Copy, Debug)]
pub struct Delta {
    /// Heads in `q` and `k`.
    pub key_heads: usize,
    /// Heads in `v`, and values in `log_decay` and `beta`.
    pub heads: usize,
    /// Values in a head.
    pub size: usize,
    /// Whether `log_decay` has a value for each of a head's key values, instead of one.
    pub decays_by_key: bool,
    /// Keeps the normalization of `q` and `k` finite.
    pub epsilon: f32,
}
