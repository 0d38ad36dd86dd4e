//! A plugin with a bug.

use hearth_plugin::{Dialect, Family, Graph, Header, Result};

hearth_plugin::export!(Panics);

struct Panics;

impl Family for Panics {
    const NAME: &str = "panics";
    const ARCHITECTURES: &[&str] = &["plain"];

    fn graph(header: &Header) -> Result<Graph> {
        panic!("lost among {} tensors", header.tensors.len())
    }

    fn dialect(_: &Header) -> Dialect {
        Dialect::default()
    }
}
