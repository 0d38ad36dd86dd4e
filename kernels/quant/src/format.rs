//! The tensor types that Hearth reads. Ids and sizes are those of the GGUF specification.

macro_rules! formats {
    ($($name:ident = $id:literal: $len:literal in $bytes:literal,)*) => {
        /// How a tensor's values are stored. A row is a whole number of blocks.
        #[allow(non_camel_case_types, missing_docs, reason = "the names are GGUF's own")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Format {
            $($name = $id,)*
            /// Whole numbers, for tables. No product takes them.
            I32 = 26,
        }

        impl Format {
            /// Every format of weights, which is all but [`Format::I32`].
            pub const ALL: &[Format] = &[$(Format::$name,)*];

            /// GGUF's name for it.
            pub const fn name(self) -> &'static str {
                match self { $(Format::$name => stringify!($name),)* Format::I32 => "I32" }
            }

            /// Values in a block.
            #[inline]
            pub const fn block_len(self) -> usize {
                match self { $(Format::$name => $len,)* Format::I32 => 1 }
            }

            /// Bytes in a block.
            #[inline]
            pub const fn block_bytes(self) -> usize {
                match self { $(Format::$name => $bytes,)* Format::I32 => 4 }
            }
        }
    };
}

formats! {
    F32 = 0: 1 in 4,
    F16 = 1: 1 in 2,
    Q4_0 = 2: 32 in 18,
    Q4_1 = 3: 32 in 20,
    Q5_0 = 6: 32 in 22,
    Q5_1 = 7: 32 in 24,
    Q8_0 = 8: 32 in 34,
    Q2_K = 10: 256 in 84,
    Q3_K = 11: 256 in 110,
    Q4_K = 12: 256 in 144,
    Q5_K = 13: 256 in 176,
    Q6_K = 14: 256 in 210,
    IQ2_XXS = 16: 256 in 66,
    IQ2_XS = 17: 256 in 74,
    IQ3_XXS = 18: 256 in 98,
    IQ1_S = 19: 256 in 50,
    IQ4_NL = 20: 32 in 18,
    IQ3_S = 21: 256 in 110,
    IQ2_S = 22: 256 in 82,
    IQ4_XS = 23: 256 in 136,
    IQ1_M = 29: 256 in 56,
    BF16 = 30: 1 in 2,
    MXFP4 = 39: 32 in 17,
    Q2_0 = 42: 64 in 18,
}

impl Format {
    /// The format with this GGUF type id.
    pub fn from_id(id: u32) -> Option<Format> {
        Format::ALL.iter().copied().chain([Format::I32]).find(|&format| format as u32 == id)
    }

    /// Whether values are stored as plain floats.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Format::F32 | Format::F16 | Format::BF16)
    }

    /// Bytes that hold `len` values, a whole number of blocks.
    #[inline]
    pub const fn bytes(self, len: usize) -> usize {
        len / self.block_len() * self.block_bytes()
    }
}
