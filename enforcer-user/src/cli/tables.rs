//! Tables for a terminal and for a spreadsheet.

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};

/// Columns that `is_figure` picks by their position are set flush right.
pub(super) fn for_terminal<Row: IntoIterator<Item = String>>(
    header: impl IntoIterator<Item = impl ToString>,
    rows: impl IntoIterator<Item = Row>,
    is_figure: impl Fn(usize) -> bool,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header.into_iter().map(|it| it.to_string()));
    table.add_rows(rows);
    for (at, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if is_figure(at) {
            CellAlignment::Right
        } else {
            CellAlignment::Left
        });
    }
    table.trim_fmt()
}

/// No cell is negative, so a spreadsheet would run any that starts with a sign as a formula.
pub(super) fn as_csv<Row: IntoIterator<Item = String>>(
    header: impl IntoIterator<Item = impl ToString>,
    rows: impl IntoIterator<Item = Row>,
) -> Result<String> {
    let as_text = |cell: String| {
        if cell.starts_with(['=', '+', '-', '@']) { format!("'{cell}") } else { cell }
    };
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(header.into_iter().map(|it| it.to_string()))?;
    rows.into_iter().try_for_each(|row| writer.write_record(row.into_iter().map(as_text)))?;
    Ok(String::from_utf8(writer.into_inner()?)?.trim_end().into())
}
