//! The Qwen family.
