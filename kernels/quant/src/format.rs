//! The tensor types that Hearth reads. Ids and sizes are those of the GGUF specification.

macro_rules! formats {
    ($($name:ident = $id:literal: $len:literal in $bytes:literal,)*) => {
        /// How a tensor's values are stored. A row is a whole number of blocks.
        #[allow(non_camel_case_types, missing_docs, reason = "the names are GGUF's own")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Format { $($name = $id,)* }

        impl Format {
            /// Every format.
            pub const ALL: &[Format] = &[$(Format::$name,)*];

            /// GGUF's name for it.
            pub const fn name(self) -> &'static str {
                match self { $(Format::$name => stringify!($name),)* }
            }

            /// Values in a block.
            #[inline]
            pub const fn block_len(self) -> usize {
                match self { $(Format::$name => $len,)* }
            }

            /// Bytes in a block.
            #[inline]
            pub const fn block_bytes(self) -> usize {
                match self { $(Format::$name => $bytes,)* }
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
    IQ3_XXS = 18: 256 in 98,
    IQ4_NL = 20: 32 in 18,
    IQ3_S = 21: 256 in 110,
    IQ4_XS = 23: 256 in 136,
    BF16 = 30: 1 in 2,
}

impl Format {
    /// The format with this GGUF type id.
    pub fn from_id(id: u32) -> Option<Format> {
        Format::ALL.iter().copied().find(|&format| format as u32 == id)
    }

    /// Whether values are stored as plain floats.
    #[inline]
    pub const fn is_float(self) -> bool {
        self.block_len() == 1
    }

    /// Bytes that hold `len` values, a whole number of blocks.
    #[inline]
    pub const fn bytes(self, len: usize) -> usize {
        len / self.block_len() * self.block_bytes()
    }
}
