//! Holds docs/reference/settings.md to the code.

use super::super::field::{Field, Stance};
use super::super::table::FIELDS;
use super::*;

const MANUAL: &str = include_str!("../../../../../docs/reference/settings.md");

fn section(heading: &str) -> &'static str {
    MANUAL.split("\n## ").find(|section| section.starts_with(heading)).unwrap()
}

/// The cells of each row of a section's table, without their backticks.
fn rows(heading: &str) -> Vec<Vec<&'static str>> {
    let lines = section(heading).lines().filter_map(|line| line.strip_prefix('|')?.strip_suffix('|')).skip(2);
    lines.map(|line| line.split('|').map(|cell| cell.trim().trim_matches('`')).collect()).collect()
}

#[test]
fn the_manual_lists_the_honoured_settings_with_their_flags_and_defaults() {
    let row = |field: &Field| [if field.is_in_file() { field.key } else { "" }, field.flag, field.default];
    let honoured: Vec<_> = FIELDS.iter().filter(|field| matches!(field.stance, Stance::Honoured)).map(row).collect();
    assert_eq!(rows("Honoured").iter().map(|row| &row[..3]).collect::<Vec<_>>(), honoured);
    for gate in gates::HONOURED {
        assert!(section("Honoured").contains(gate), "{gate}");
    }
}

#[test]
fn the_manual_lists_the_ignored_settings() {
    let row = |field: &Field| [if field.is_in_file() { field.key } else { "" }, field.flag];
    let ignored: Vec<_> = FIELDS.iter().filter(|field| matches!(field.stance, Stance::Ignored)).map(row).collect();
    assert_eq!(rows("Ignored").iter().map(|row| &row[..2]).collect::<Vec<_>>(), ignored);
}

#[test]
fn the_manual_shows_every_own_setting_at_its_default() {
    let example = section("Own").split("```").nth(1).unwrap().strip_prefix("yaml").unwrap();
    assert_eq!(own::read(Some(&file("/own", example)), None), Ok(Own::default()));
    let refusal = own::read(Some(&file("/own", "cni: {other: 1}")), None).unwrap_err().cause;
    let keys: Vec<_> = refusal.split('`').skip(3).step_by(2).collect();
    assert!(keys.contains(&"managed") && keys.iter().all(|key| example.contains(&format!("  {key}:"))), "{keys:?}");
    assert!(section("Own").contains(OWN_FILE));
}

#[test]
fn the_manual_states_the_input_limits() {
    let limits = [
        format!("{} MiB", document::MAX_BYTES >> 20),
        document::MAX_DEPTH.to_string(),
        document::MAX_VALUES.to_string(),
    ];
    assert_eq!(rows("Input").iter().map(|row| row[1].replace(',', "")).collect::<Vec<_>>(), limits);
}
