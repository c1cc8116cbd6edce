//! Finds how one release of KnowLine differs from the others, from the scripts beside its weights.

use anyhow::{Context, Result};
use gavel_protocol::{Content, QuestionType};
use regex::Regex;

use super::flat::flat;
use crate::folder::Folder;
use crate::layout::python::pystr;
use crate::layout::settings;
use crate::layout::temperature::{ByType, ByTypeSetting};

// These two are never read: a checkpoint is recognised by having them.
pub const SCRIPT: &str = "knowline_layout.py";
pub const SERVER: &str = "knowline_server.py";
/// The shell script that starts the makers' server.
pub const LAUNCHER: &str = "serve_knowline.sh";
pub const TEMPERATURES: &str = "temperatures.json";

const HEADER_FLAG: &str = "--header-when-long";
/// The one entry of the `temperatures.json` that KnowLine ships. REAX uses it where that file is missing.
const REAX_SCORE_TEMPERATURE: f64 = 0.6944;

pub struct Release {
    /// Whether a short request is read twice.
    pub reads_twice: bool,
    /// A request that is read once gets a header, if no prompt then has more tokens than this.
    pub header_up_to: Option<usize>,
    /// Writes the description of a noul's yes or no.
    pub describe_side: fn(&Content) -> String,
}

impl Release {
    pub fn read(folder: &Folder) -> Result<Self> {
        let is_older = folder.has(SERVER) && !folder.has(SCRIPT) && !is_reax_part(folder);
        Ok(Self {
            reads_twice: !is_older,
            header_up_to: header_limit(&folder.optional_text(LAUNCHER)?.unwrap_or_default())?,
            describe_side: if is_older { |side| pystr(side).to_string() } else { flat },
        })
    }
}

pub fn is_marked(folder: &Folder) -> bool {
    folder.has(SCRIPT) || folder.has(SERVER) || is_reax_part(folder)
}

pub fn temperatures(folder: &Folder) -> Result<ByType> {
    Ok(match settings::read_optional(folder, TEMPERATURES)? {
        Some(ByTypeSetting(by_type)) => by_type,
        None if is_reax_part(folder) => ByType::from([(QuestionType::Score, REAX_SCORE_TEMPERATURE)]),
        None => ByType::new(),
    })
}

/// The REAX ensemble keeps its KnowLine checkpoint in a folder of this name, and the makers' script outside it.
fn is_reax_part(folder: &Folder) -> bool {
    folder.path().ends_with("part-g")
}

/// Reads the header's token limit from the makers' script. The script is never run, so the value must stand
/// in it: as a number, or as the default of a variable.
fn header_limit(script: &str) -> Result<Option<usize>> {
    let comment = Regex::new(r"(?m)(^|\s)#.*$").expect("a valid pattern");
    let commands = comment.replace_all(script, "");
    let Some((_, rest)) = commands.rsplit_once(HEADER_FLAG) else { return Ok(None) };
    let value =
        Regex::new(r#"^[\s=\\"']+(?:\$\{\w+:?-)?([0-9]+)(?:[\s"'});\\]|$)"#).expect("a valid pattern");
    let limit: Option<usize> = value.captures(rest).and_then(|found| found[1].parse().ok());
    let limit = limit
        .with_context(|| format!("{LAUNCHER}: `{HEADER_FLAG}` is not followed by a number; write one"))?;
    Ok(Some(limit).filter(|&limit| limit > 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_s_limit_is_found_however_the_script_passes_it() {
        for (script, limit) in [
            ("python s.py --header-when-long 32000", Some(32_000)),
            ("python s.py --header-when-long=900 --port 80\r\n", Some(900)),
            ("python s.py \\\r\n  --header-when-long \\\n  '900' \\\n", Some(900)),
            ("ARGS=(--header-when-long \"${LIMIT:-900}\")", Some(900)),
            (
                "# --header-when-long N adds a header\npython s.py --header-when-long 7 # --header-when-long 8",
                Some(7),
            ),
            ("python s.py\n#  --header-when-long 900", None),
            ("python s.py --header-when-long 0", None),
            ("", None),
        ] {
            assert_eq!(header_limit(script).unwrap(), limit, "{script}");
        }
    }

    #[test]
    fn a_limit_that_only_a_shell_could_work_out_is_refused() {
        for script in ["--header-when-long $LIMIT", "--header-when-long 32k", "--header-when-long"] {
            assert!(header_limit(script).unwrap_err().to_string().contains("not followed by a number"));
        }
    }
}
