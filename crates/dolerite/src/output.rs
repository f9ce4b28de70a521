//! What commands show: lines, tables and progress.

use std::io::Write;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;

/// Prints a line. A closed output is ignored, since it does not undo the command's work.
pub fn print(text: &str) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

pub fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => "-".to_owned(),
        other => other.to_string(),
    }
}

pub fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub fn table(columns: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let heading = Vec::from_iter(columns.iter().map(|column| column.to_uppercase()));
    let rows = Vec::from_iter([heading].into_iter().chain(rows));
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let line = |row: &Vec<String>| {
        let cells = row
            .iter()
            .enumerate()
            .map(|(column, cell)| format!("{cell:0$}  ", width(column)));
        cells.collect::<String>().trim_end().to_owned()
    };
    Vec::from_iter(rows.iter().map(line)).join("\n")
}

/// Makes a progress bar, which appears only on a terminal and is cleared when dropped.
pub fn progress_bar(size: u64, activity: &'static str) -> ProgressBar {
    let template = "{msg} [{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec} {eta}";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::new(size)
        .with_style(style.progress_chars("=> "))
        .with_message(activity)
        .with_finish(ProgressFinish::AndClear)
}
