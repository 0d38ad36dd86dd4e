//! `hearth run`: one answer, or a chat, in the terminal.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::{Value, json};

use super::client::Client;
use super::output::{self, Output, note, text};
use crate::terminal;

const ROUTE: &str = "/v1/chat/completions";
const HELP: &str = "/clear starts over, Ctrl-C stops a reply, and /bye or Ctrl-D leaves.";

/// What to ask of which model.
#[derive(clap::Args)]
pub struct Args {
    /// A name from `hearth ls`, or anything that `hearth pull` takes, which is then pulled if need be
    pub model: Option<String>,
    /// Ask this and leave. Piped input is added to it
    prompt: Vec<String>,
    /// The system prompt
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// 0 always takes the likeliest token
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// The most tokens in a reply
    #[arg(long, value_name = "N")]
    max_tokens: Option<u32>,
}

pub async fn run(client: &mut Client, args: Args, out: Output) -> Result<()> {
    let model = client.post("/admin/show", json!({"model": args.model})).await?;
    let mut chat = Chat {
        settings: json!({"model": model["name"], "temperature": args.temperature, "max_tokens": args.max_tokens}),
        messages: Vec::from_iter(args.system.map(|system| json!({"role": "system", "content": system}))),
        out,
    };
    let mut prompt = args.prompt.join(" ");
    if !io::stdin().is_terminal() {
        prompt = format!("{prompt}\n\n{}", io::read_to_string(io::stdin()).context("cannot read the piped input")?);
        ensure!(!prompt.trim().is_empty(), "there is no prompt: give one as an argument or on standard input");
    }
    if !prompt.is_empty() {
        return chat.turn(client, prompt.trim_matches('\n')).await;
    }

    aside(&format!("Chatting with {}. {HELP}\n", text(&model["name"])));
    let (mut editor, start) = (DefaultEditor::new()?, chat.messages.len());
    loop {
        // The runtime's worker goes on meanwhile, and so hangs up on a reply that was stopped.
        let line = match editor.readline("> ") {
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            line => line?,
        };
        editor.add_history_entry(&line)?;
        match line.trim() {
            "" => {}
            "/bye" | "/exit" | "/quit" => return Ok(()),
            "/help" | "/?" => aside(&format!("{HELP}\n")),
            "/clear" => chat.messages.truncate(start),
            _ => {
                // Another command's daemon may have ended with it.
                client.ensure().await?;
                chat.turn(client, &line).await.unwrap_or_else(|error| note(&format!("{error:#}")));
                note("");
            }
        }
    }
}

struct Chat {
    settings: Value,
    messages: Vec<Value>,
    out: Output,
}

impl Chat {
    /// Prints the reply to `prompt`. A turn that fails or is stopped leaves no trace in the conversation.
    async fn turn(&mut self, client: &Client, prompt: &str) -> Result<()> {
        let question = json!({"role": "user", "content": prompt});
        let mut request = self.settings.clone();
        request["messages"] = self.messages.iter().chain([&question]).cloned().collect();
        let answer = tokio::select! {
            answer = self.answer(client, request) => answer?,
            _ = tokio::signal::ctrl_c() => bail!("stopped"),
        };
        self.messages.extend([question, answer]);
        Ok(())
    }

    async fn answer(&self, client: &Client, mut request: Value) -> Result<Value> {
        if self.out.json {
            let reply = client.post(ROUTE, request).await?;
            self.out.show(&reply, text)?;
            return Ok(reply["choices"][0]["message"].clone());
        }
        request["stream"] = true.into();
        request["stream_options"] = json!({"include_usage": true});
        let mut reply = Reply::new();
        client.stream(ROUTE, request, |chunk| reply.show(&chunk)).await?;
        Ok(json!({"role": "assistant", "content": reply.answer, "reasoning_content": reply.thinking}))
    }
}

/// A reply on its way to the screen: the answer on standard output, all else on standard error.
struct Reply {
    spinner: ProgressBar,
    first_token: Option<Instant>,
    thinking: String,
    answer: String,
    remarks: Vec<String>,
}

impl Reply {
    fn new() -> Self {
        let spinner = ProgressBar::new_spinner();
        spinner.enable_steady_tick(Duration::from_millis(120));
        Self { spinner, first_token: None, thinking: String::new(), answer: String::new(), remarks: Vec::new() }
    }

    fn show(&mut self, chunk: &Value) -> Result<()> {
        let choice = &chunk["choices"][0];
        let [thinking, answer] =
            ["reasoning_content", "content"].map(|key| choice["delta"][key].as_str().unwrap_or(""));
        if self.first_token.is_none() && !(thinking.is_empty() && answer.is_empty()) {
            self.first_token = Some(Instant::now());
            self.spinner.finish_and_clear();
        }
        self.thinking += thinking;
        aside(thinking);
        if self.answer.is_empty() && !answer.is_empty() && !self.thinking.is_empty() {
            aside("\n\n");
        }
        self.answer += answer;
        output::print(answer)?;

        if choice["finish_reason"] == "length" {
            self.remarks.push("cut off at the output limit or the end of the context".into());
        }
        if let (Some(tokens @ 2..), Some(first)) = (chunk["usage"]["completion_tokens"].as_u64(), self.first_token) {
            let speed = (tokens - 1) as f64 / first.elapsed().as_secs_f64();
            self.remarks.extend(io::stderr().is_terminal().then(|| format!("{tokens} tokens, {speed:.1} a second")));
        }
        Ok(())
    }
}

impl Drop for Reply {
    /// Ends the line, however the reply ended.
    fn drop(&mut self) {
        self.spinner.finish_and_clear();
        if self.first_token.is_some() && !self.answer.ends_with('\n') {
            let _ = output::print("\n");
        }
        self.remarks.iter().for_each(|remark| aside(&format!("({remark})\n")));
    }
}

/// Dimmed where standard error is a terminal.
fn aside(text: &str) {
    if !text.is_empty() {
        let _ = write!(io::stderr(), "{}", console::style(terminal::lines(text)).dim().for_stderr());
    }
}
