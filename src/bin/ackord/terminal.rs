//! What a person sees: tables, progress and questions, with nothing from a message able to steer the terminal.

use std::io::{IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressStyle};

/// Control characters, and those that turn the direction of text, are shown as escapes.
pub fn plain(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().fold(String::with_capacity(text.len()), |mut shown, c| {
        match steers(c) {
            true => shown.extend(c.escape_default()),
            false => shown.push(c),
        }
        shown
    })
}

/// An error and its causes, leaving out a cause that its parent already quotes.
pub fn describe(error: &anyhow::Error) -> String {
    let add = |text: String, cause: String| if text.contains(&cause) { text } else { format!("{text}: {cause}") };
    let text = error.chain().map(ToString::to_string).reduce(add).unwrap_or_default();
    text.lines().map(plain).collect::<Vec<_>>().join("\n")
}

/// Unlike `println!`, this does not panic when the reader has gone.
pub fn print(line: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{line}")?)
}

/// One line of JSON Lines. JSON itself lets some control characters through, so they are escaped too.
pub fn print_json(value: &serde_json::Value) -> Result<()> {
    let line = value.to_string();
    let steers = |c: char| ('\u{7f}'..='\u{9f}').contains(&c);
    match line.contains(steers) {
        true => print(
            line.chars().map(|c| if steers(c) { format!("\\u{:04x}", c as u32) } else { c.into() }).collect::<String>(),
        ),
        false => print(line),
    }
}

pub fn print_count(what: &str, count: u64, json: bool) -> Result<()> {
    if json { print_json(&serde_json::json!({what: count})) } else { print(format!("{what} {count}")) }
}

pub fn print_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).add_rows(rows.into_iter().map(|row| row.map(|cell| plain(&cell))));
    if header.iter().any(|title| !title.is_empty()) {
        table.set_header(header);
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    print(table.trim_fmt())
}

/// The start of a text, for a table's cell.
pub fn shorten(text: &str, characters: usize) -> String {
    text.char_indices().nth(characters).map_or_else(|| text.into(), |(end, _)| format!("{}…", &text[..end]))
}

/// The two largest units.
pub fn rough(time: Duration) -> String {
    let exact = humantime::format_duration(Duration::from_secs(time.as_secs())).to_string();
    exact.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// Drawn on stderr, and only if that is a terminal.
pub fn progress(total: u64, what: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {human_pos}/{human_len} {msg}")
        .expect("the template is valid");
    ProgressBar::new(total).with_style(style).with_prefix(what)
}

pub fn confirm(question: &str) -> Result<()> {
    if !std::io::stdin().is_terminal() {
        bail!("{question} There is no terminal to ask on; pass --yes");
    }
    eprint!("{question} [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    if !["y", "yes"].contains(&&*answer.trim().to_lowercase()) {
        bail!("nothing was discarded");
    }
    Ok(())
}

/// A message for `--json` and `show`. A body that is not UTF-8 is given as a list of bytes.
pub fn message_json(message: &ackord::Message) -> serde_json::Value {
    let body = str::from_utf8(message.body()).map_or_else(|_| serde_json::Value::from(&message.body()[..]), Into::into);
    serde_json::json!({
        "exchange": message.exchange(),
        "routing_key": message.routing_key(),
        "type": message.kind(),
        "content_type": message.content_type(),
        "headers": message.headers().collect::<serde_json::Value>(),
        "body": body,
    })
}
