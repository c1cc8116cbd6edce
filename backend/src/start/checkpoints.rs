//! From a model's files to its families and heads, with each file read once.

use anyhow::{Context, Result, ensure};
use gavel_protocol::fitted::Basis;
use gavel_protocol::link::{Fitting, Level, ModelSettings, Part, Phase, Pin, Served, Settings};

use super::files::{Fetched, Files, failure_of};
use super::identity;
use crate::family::Family;
use crate::layout;
use crate::planner::{self, Heads};
use crate::report::Reporter;

/// One model, known in full and not yet loaded.
pub struct Checkpoints {
    /// One for each part of an ensemble.
    pub families: Vec<Family>,
    pub heads: Heads,
    pub served: Served,
}

impl Checkpoints {
    /// By model. It checks every tensor's name, shape and type, and loads none.
    pub fn read_all(settings: &Settings, reporter: &Reporter) -> Result<(Vec<Self>, Pin)> {
        let (files, pin) = Files::fetch_all(settings, reporter)?;
        reporter.enter(Phase::Loading);
        let read = |(model, files)| Self::read(model, files, settings, reporter);
        Ok((settings.models.iter().zip(files).map(read).collect::<Result<_>>()?, pin))
    }

    /// Lowers each part's limit on a prompt's tokens to at most `most`.
    pub fn limit_tokens(&mut self, most: usize) {
        for (family, part) in self.families.iter_mut().zip(&mut self.served.parts) {
            family.max_tokens = family.max_tokens.min(most);
            part.max_tokens = family.max_tokens;
        }
    }

    fn read(settings: &ModelSettings, files: Files, server: &Settings, reporter: &Reporter) -> Result<Self> {
        let digest = identity::digest(&files);
        let version_1_digest = identity::version_1_digest(&files);
        let names = files.names();
        let model = names.join("+");
        let families = read_families(settings, files, &digest, reporter)?;
        ensure!(
            families.len() == 1 || families.iter().all(|family| family.reader.embedder().is_none()),
            "an embedding model cannot be part of an ensemble; give it a name of its own in the config file"
        );
        let parts: Vec<_> = families
            .iter()
            .zip(names)
            .map(|(family, name)| part(family, name, server.max_questions))
            .collect();
        let basis = match planner::why_unfittable(&families) {
            Some(reason) => Err(reason),
            None => Ok(Basis {
                model: model.clone(),
                digest: digest.clone(),
                layout: parts[0].layout.clone(),
                precision: settings.precision.name().into(),
            }),
        };
        let width = families[0].feature_width();
        let heads =
            Heads::load(&settings.fitted, basis.as_ref().map_err(String::as_str), &version_1_digest, width)?;
        let describe =
            |part: &Part| format!("{} checkpoint read in the {} layout", part.architecture, part.layout);
        let served = Served {
            name: settings.name.clone(),
            model,
            description: parts.iter().map(describe).collect::<Vec<_>>().join(" and "),
            release_date: families.iter().map(|family| family.release_date.clone()).max().unwrap_or_default(),
            precision: settings.precision,
            fingerprint: identity::fingerprint(&digest, &families, settings, server)?,
            fitting: Fitting { basis: basis.ok(), files: heads.files.clone(), heads: heads.served.clone() },
            parts,
        };
        Ok(Self { families, heads, served })
    }
}

fn read_families(
    settings: &ModelSettings,
    files: Files,
    digest: &str,
    reporter: &Reporter,
) -> Result<Vec<Family>> {
    let options = layout::Options {
        layout: settings.layout.clone(),
        temperatures: settings.temperatures.clone(),
        max_tokens: settings.max_tokens,
    };
    let mut families = Vec::new();
    for (source, Fetched { subfolder, outline, weights }) in files.parts {
        let name = files.verified[source].name(&subfolder);
        let failure = || failure_of(settings, &name);
        let family = Family::read(outline, weights, &options, &reporter.progress).with_context(failure)?;
        let mut family = family.at_precision(settings.precision);
        // The layout chooses the head.
        let (layout, precision) = (family.reader.surface().layout, settings.precision.name());
        family.packing = format!("{digest} {source} {subfolder:?} {layout} {precision}");
        family.check().with_context(failure)?;
        if family.reader.surface().layout == layout::GENERAL && options.layout.is_none() {
            reporter.log(Level::Warn, not_a_decision_model(&name));
        }
        families.push(family);
    }
    Ok(families)
}

fn part(family: &Family, model: String, max_questions: usize) -> Part {
    let surface = family.reader.surface();
    Part {
        model,
        architecture: family.blueprint.architecture.into(),
        layout: surface.layout.into(),
        max_tokens: family.max_tokens,
        max_questions: surface.max_questions.min(max_questions),
        max_options: surface.max_options,
        depends_on_siblings: surface.depends_on_siblings,
        reads_instructions: surface.reads_instructions,
        temperatures: surface.temperatures.clone(),
    }
}

/// A decision model that has lost its family's mark would otherwise give poor answers without a word.
fn not_a_decision_model(name: &str) -> String {
    let layout = layout::GENERAL;
    format!(
        "{name} has no mark of a decision model, so it is read as a general chat model, in the `{layout}` layout; \
         if it was trained to decide, name its layout with --layout, and otherwise `--layout {layout}` ends this warning"
    )
}
