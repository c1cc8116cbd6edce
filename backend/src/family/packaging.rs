//! Which files a checkpoint is made of. A family that brings files of its own is known by one of them.

use anyhow::{Result, ensure};

use crate::folder::Folder;
use crate::layout::embedding::{self, Embedder};
use crate::layout::{
    self, CLEF_CONFIG, CLEF_WEIGHTS, LAYA_CONFIG, Prompter, READOUT, Reader, TOKENIZER_FILE,
};
use crate::model::{self, Blueprint};
use crate::weights::{self, ADAPTER_CONFIG, ADAPTER_WEIGHTS, Base, HeadFile, KEV_FILE};

/// The folders of an ensemble that ships as one checkpoint.
const PART_FOLDERS: [&str; 2] = ["part-g/", "part-q/"];
const ENCODER_CONFIG: &str = "encoder/config.json";

/// The others of each list count only where its first is present, since other checkpoints use their names too.
const OWN_FILES: [&[&str]; 4] = [
    &[LAYA_CONFIG, ENCODER_CONFIG, "tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json"],
    &[KEV_FILE, ADAPTER_CONFIG, ADAPTER_WEIGHTS],
    &[CLEF_CONFIG, CLEF_WEIGHTS],
    embedding::FILES,
];

/// One checkpoint, and where it keeps what.
pub struct Package {
    pub folder: Folder,
    pub head_file: HeadFile,
    /// The folder of its base, if it is an adapter.
    base: Option<Folder>,
}

impl Package {
    pub fn open(folder: Folder) -> Self {
        Self { head_file: HeadFile::read(&folder), folder, base: None }
    }

    /// The checkpoint that it needs beneath it, if it is an adapter.
    pub fn named_base(&self) -> Result<Option<Base>> {
        let has_adapter = self.folder.has(ADAPTER_CONFIG);
        if !self.head_file.is_kevs() || (self.folder.has(model::CONFIG) && !has_adapter) {
            return Ok(None);
        }
        let base = self.head_file.kev()?.base.clone();
        if base.is_some() {
            // An adapter that will be refused should not cost the download of its base.
            weights::check_adapter(&self.folder)?;
        } else {
            ensure!(
                !has_adapter,
                "{KEV_FILE} says that the weights are whole, but there is an {ADAPTER_CONFIG}"
            );
        }
        Ok(base)
    }

    pub fn over(self, base: Folder) -> Self {
        Self { base: Some(base), ..self }
    }

    pub fn is_adapter(&self) -> bool {
        self.base.is_some()
    }

    /// The folder that has the model's layers.
    pub fn model_folder(&self) -> &Folder {
        self.base.as_ref().unwrap_or(&self.folder)
    }

    /// The file in that folder which describes them.
    pub fn config_file(&self) -> &'static str {
        if self.model_folder().has(LAYA_CONFIG) { ENCODER_CONFIG } else { model::CONFIG }
    }

    pub fn reader(&self, options: &layout::Options, blueprint: &Blueprint) -> Result<Reader> {
        let is_embedding = match &options.layout {
            Some(layout) => layout == embedding::LAYOUT,
            None => {
                !self.folder.has(LAYA_CONFIG) && (!blueprint.is_causal || self.folder.has(embedding::MODULES))
            }
        };
        if !is_embedding {
            return Ok(Reader::Prompts(Box::new(self.prompter(options, blueprint.vocabulary)?)));
        }
        ensure!(
            !blueprint.is_causal,
            "an embedding model of the architecture `{}` is not supported; use bert, roberta, xlm-roberta or modernbert",
            blueprint.architecture
        );
        let files = self.files(blueprint.vocabulary)?;
        Ok(Reader::Texts(Box::new(Embedder::load(&files, options, blueprint.hidden, blueprint.context)?)))
    }

    /// `vocabulary` is the number of tokens in the model's embedding table.
    pub fn prompter(&self, options: &layout::Options, vocabulary: usize) -> Result<Prompter> {
        Prompter::load(&self.files(vocabulary)?, options)
    }

    fn files(&self, vocabulary: usize) -> Result<layout::Files<'_>> {
        layout::Files::open(&self.folder, self.tokenizer_folder(), &self.head_file, vocabulary)
    }

    fn tokenizer_folder(&self) -> Folder {
        if self.folder.has(LAYA_CONFIG) {
            Folder::new(self.folder.path().join("tokenizer"))
        } else if self.folder.has(TOKENIZER_FILE) {
            self.folder.clone()
        } else {
            self.model_folder().clone()
        }
    }
}

/// The folder of each part of a checkpoint, as it is put before a file's name.
pub fn part_folders(has_file: impl Fn(&str) -> bool) -> Vec<String> {
    let is_ensemble = PART_FOLDERS.iter().any(|folder| has_file(&format!("{folder}{}", model::CONFIG)));
    if is_ensemble { PART_FOLDERS.map(String::from).into() } else { vec![String::new()] }
}

/// Every file that may matter to an answer, other than the weights. A revision is a hash of them in this order.
pub fn small_files(has_file: impl Fn(&str) -> bool) -> Vec<&'static str> {
    let own = OWN_FILES.into_iter().filter(|files| has_file(files[0])).flatten();
    [model::CONFIG, weights::INDEX, READOUT].iter().chain(layout::FILES).chain(own).copied().collect()
}
