//! `hearth bench`: how fast a model is on this PC, and where its time goes.

use anyhow::Result;
use serde_json::Value;

use super::output::{self, Output, list, table, text};
use crate::config::{Config, folders};

#[derive(clap::Args)]
pub struct Args {
    model: String,
    /// Lengths of the prompts to read and then write after
    #[arg(long, value_name = "N,N", value_delimiter = ',', default_value = "0,4096,32768")]
    depths: Vec<usize>,
    /// Tokens to write at each depth
    #[arg(long, value_name = "N", default_value = "128")]
    tokens: std::num::NonZeroUsize,
}

pub fn bench(mut config: Config, args: Args, out: Output) -> Result<()> {
    config.models_dir.0.push(folders::system_models());
    let model = config.library().open(&args.model, &config.plugins())?;
    output::note("Measuring in this process. If a daemon holds the GPU, run `hearth unload` first.");
    let report = hearth_engine::bench(&config.engine(), &model, &args.depths, args.tokens.get())?;
    out.show(&serde_json::to_value(report)?, describe)
}

fn describe(report: &Value) -> String {
    let number = |value: &Value, unit: f64, digits: usize| {
        value.as_f64().map_or("-".into(), |x| format!("{:.digits$}", x / unit))
    };
    let mut page = format!("RAM reads at {} GB/s", number(&report["ram_bandwidth"], 1e9, 0));
    if let card @ Value::Object(_) = &report["placement"]["card"] {
        page += &format!(", {} at {} GB/s", text(&card["name"]), number(&report["card_bandwidth"], 1e9, 0));
    }
    page += "\n\n";
    page += &table(["DEPTH", "READ TOKENS/S", "WRITE TOKENS/S", "% HITS", "% OF CEILING"], &report["depths"], |row| {
        let [hits, ceiling] = ["hit_rate", "of_ceiling"].map(|key| number(&row[key], 0.01, 0));
        [text(&row["depth"]), number(&row["read"], 1.0, 0), number(&row["write"], 1.0, 1), hits, ceiling]
    });
    if let drafts @ Value::Object(_) = &report["drafts"] {
        let [two, four, eight] = [0, 1, 2].map(|index| number(&drafts["steps"][index], 1.0, 2));
        page += &format!("\nSteps of 2, 4 and 8 tokens take {two}, {four} and {eight} times as long as one of 1.\n\n");
        page += &table(["TEXT", "TOKENS/S", "WITH DRAFTS", "% RIGHT", "TOKENS A STEP"], &drafts["texts"], |row| {
            let [plain, drafted, per_step] = ["plain", "drafted", "per_step"].map(|key| number(&row[key], 1.0, 1));
            [text(&row["text"]), plain, drafted, number(&row["acceptance"], 0.01, 0), per_step]
        });
    }
    for row in list(&report["depths"]) {
        for (key, title, amount, unit) in
            [("pass", "LAST PASS", "operations", "GFLOP/S"), ("step", "ONE TOKEN", "bytes", "GB/S")]
        {
            if list(&row[key]).next().is_some() {
                page += "\n";
                page += &table([&format!("{title} AT {}", row["depth"]), "MS", unit], &row[key], |share| {
                    let seconds = share["seconds"].as_f64().unwrap_or(0.0);
                    [text(&share["kind"]), number(&share["seconds"], 1e-3, 3), number(&share[amount], 1e9 * seconds, 0)]
                });
            }
        }
    }
    page
}
