//! The Llama and Granite families.
