//! The flags and variables of `gavel serve` and `gavel check`, and the configuration that they make.

use std::collections::BTreeMap;
use std::env::{self, VarError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::BoolishValueParser;
use gavel_protocol::link::{ModelSettings, Precision, Settings};
use gavel_protocol::{MAX_QUESTIONS, MOST_QUESTIONS, QuestionType, Rules};
use gavel_supervisor::{Access, Config, REBUILD_ADVICE};
use tracing_subscriber::filter::LevelFilter;

use crate::fitted;
use crate::logging::Format;
use crate::values::{self, DeviceChoice, count, duration, size};

const DEFAULT_MODEL: &str = "Mapika/decider-2b@533964dae8be954c5b5e19fa4948e48408094c1e";
const MIN_CONNECTIONS: usize = 1024;
const MAX_PROXY_TOKENS: usize = 32_000;
const HOSTED_MAX_PROXY_TOKENS: usize = 64_000;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Compat {
    Off,
    Hosted,
}

#[derive(clap::Args)]
pub struct Flags {
    /// A hub repository, with an optional @revision, or a folder; give it twice for an ensemble
    #[arg(long = "model", env = "GAVEL_MODEL", value_name = "MODEL", default_value = DEFAULT_MODEL)]
    #[arg(help_heading = "Model")]
    models: Vec<String>,
    /// auto, cpu, cuda or cuda:N; fixed at the first start
    #[arg(long, env = "GAVEL_DEVICE", default_value = "auto", value_parser = values::device)]
    #[arg(help_heading = "Model")]
    device: DeviceChoice,
    /// CPU threads [default: the cores this process may use]
    #[arg(long, env = "GAVEL_THREADS", value_name = "N", value_parser = count, help_heading = "Model")]
    threads: Option<usize>,
    /// The prompt format [default: from the checkpoint]
    #[arg(long, env = "GAVEL_LAYOUT", help_heading = "Model")]
    layout: Option<String>,
    /// 1.2 for every type of question, or noul=3.2 for one; may be repeated [default: from the checkpoint]
    #[arg(long = "temperature", env = "GAVEL_TEMPERATURE", value_name = "[TYPE=]T", value_delimiter = ',')]
    #[arg(value_parser = values::temperature, help_heading = "Model")]
    temperatures: Vec<(Option<QuestionType>, f64)>,
    /// full; on a CPU int16 (faster, with nearly the same answers) or int8 (fastest and smallest); or fp8 (half the weights' memory, on a GPU too)
    #[arg(long, env = "GAVEL_PRECISION", default_value = "full", value_parser = values::precision)]
    #[arg(help_heading = "Model")]
    precision: Precision,
    /// Memory for prefixes kept between requests; 0 keeps none [default: 512MiB, or what the memory plan leaves]
    #[arg(long, env = "GAVEL_PREFIX_CACHE", value_name = "SIZE", value_parser = values::size_or_zero)]
    #[arg(help_heading = "Model")]
    prefix_cache: Option<u64>,
    /// A file from `gavel fit`, whose heads answer the questions that they were fitted for; may be repeated
    #[arg(long, env = "GAVEL_FITTED", value_name = "FILE", help_heading = "Model")]
    fitted: Vec<String>,
    /// Run every op in its plain candle form: slower, and a check on the tuned ones
    #[arg(long, env = "GAVEL_PLAIN_OPS", value_parser = BoolishValueParser::new(), help_heading = "Model")]
    plain_ops: bool,
    /// On CUDA, compute in bf16 and not f16: less exact, for a model whose activations overflow f16
    #[arg(long, env = "GAVEL_BF16", value_parser = BoolishValueParser::new(), help_heading = "Model")]
    bf16: bool,
    /// Time every op on the device, for the metrics gavel_op_seconds_total and gavel_op_calls_total
    #[arg(long, env = "GAVEL_PROFILE", value_parser = BoolishValueParser::new(), help_heading = "Model")]
    profile: bool,

    /// Any other than a loopback host needs a key or --no-auth
    #[arg(long, env = "GAVEL_HOST", default_value = "127.0.0.1", help_heading = "Access")]
    host: String,
    /// 0 takes any free port
    #[arg(long, env = "GAVEL_PORT", default_value = "8080", value_parser = values::port, help_heading = "Access")]
    port: u16,
    /// Bearer keys, one a line, as KEY or KEY # NAME; reread by `gavel reload` and `gavel restart`
    #[arg(long, env = "GAVEL_API_KEY_FILE", value_name = "PATH", help_heading = "Access")]
    api_key_file: Option<PathBuf>,
    /// Keys of this name see every key's usage in /status and /metrics, as keys with no name do; may be repeated
    #[arg(long = "operator", env = "GAVEL_OPERATOR", value_name = "NAME", value_delimiter = ',')]
    #[arg(help_heading = "Access")]
    operators: Vec<String>,
    /// Allow a host that is not loopback without a key
    #[arg(long, env = "GAVEL_NO_AUTH", value_parser = BoolishValueParser::new(), help_heading = "Access")]
    no_auth: bool,
    /// Where `gavel status` and `gavel restart` connect [default: found from the port]
    #[arg(long, env = "GAVEL_CONTROL_SOCKET", value_name = "PATH", help_heading = "Access")]
    control_socket: Option<PathBuf>,

    /// A TOML file whose keys are these flags' names, and whose [models.NAME] tables add models
    #[arg(long, env = "GAVEL_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// hosted: behave as TypeSafe's service does, for clients written against it alone
    #[arg(long, env = "GAVEL_COMPAT", value_name = "MODE", default_value = "off")]
    compat: Compat,
    /// The backend program [default: gavel-backend, beside this one]
    #[arg(long, env = "GAVEL_BACKEND", value_name = "PATH")]
    backend: Option<PathBuf>,
    /// The log goes to stderr, and holds no bodies and no keys
    #[arg(long, env = "GAVEL_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: Format,
    /// error, warn, info (a line for each decision) or debug (also for each probe)
    #[arg(long, env = "GAVEL_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    pub log_level: LevelFilter,
    /// Append each state, with its questions and answers, to this private file; `gavel reload` reopens it
    #[arg(long, env = "GAVEL_DECISION_LOG", value_name = "FILE")]
    decision_log: Option<PathBuf>,

    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    timeouts: Timeouts,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
struct Limits {
    /// A body's size, before and after decompression
    #[arg(long, env = "GAVEL_MAX_BODY", value_name = "SIZE", default_value = "16MiB", value_parser = size)]
    max_body: u64,
    /// A request's characters divided by 4, checked before it is tokenized [default: 32000, or 64000 if hosted]
    #[arg(long, env = "GAVEL_MAX_INPUT_PROXY_TOKENS", value_name = "N", value_parser = count)]
    max_input_proxy_tokens: Option<usize>,
    /// Questions in one request, up to 1024 [default: 64, or 1024 if hosted]
    #[arg(long, env = "GAVEL_MAX_QUESTIONS", value_name = "N", value_parser = values::question_count)]
    max_questions: Option<usize>,
    /// Real tokens in one prompt [default: 36864, or the model's context if less]
    #[arg(long, env = "GAVEL_MAX_TOKENS", value_name = "N", value_parser = count)]
    max_tokens: Option<usize>,
    /// Prompts that one request expands to
    #[arg(long, env = "GAVEL_MAX_ROWS", value_name = "N", default_value = "1024", value_parser = count)]
    max_rows: usize,
    /// Requests admitted and not yet answered
    #[arg(long, env = "GAVEL_MAX_QUEUE", value_name = "N", default_value = "256", value_parser = count)]
    max_queue: usize,
    /// Open connections [default: 1024, or twice --max-queue if more]
    #[arg(long, env = "GAVEL_MAX_CONNECTIONS", value_name = "N", value_parser = count)]
    max_connections: Option<usize>,
    /// A hard cap on the backend: device memory on CUDA, its own memory on the CPU
    #[arg(long, env = "GAVEL_MEMORY_CAP", value_name = "SIZE", value_parser = size)]
    memory_cap: Option<u64>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Timeouts")]
struct Timeouts {
    /// The caller's clock: cancels the request and kills nothing
    #[arg(long, env = "GAVEL_REQUEST_TIMEOUT", value_name = "TIME", default_value = "300s", value_parser = duration)]
    request_timeout: Duration,
    /// The operator's clock: no progress for this long kills the backend
    #[arg(long, env = "GAVEL_STALL_TIMEOUT", value_name = "TIME", default_value = "30s", value_parser = duration)]
    stall_timeout: Duration,
    /// From a request's first byte to the end of its headers
    #[arg(long, env = "GAVEL_HEADER_TIMEOUT", value_name = "TIME", default_value = "10s", value_parser = duration)]
    header_timeout: Duration,
    /// From the end of the headers to the end of the body
    #[arg(long, env = "GAVEL_BODY_TIMEOUT", value_name = "TIME", default_value = "30s", value_parser = duration)]
    body_timeout: Duration,
    /// Between requests on one connection; keep it above your proxy's
    #[arg(long, env = "GAVEL_IDLE_TIMEOUT", value_name = "TIME", default_value = "75s", value_parser = duration)]
    idle_timeout: Duration,
}

impl Flags {
    fn is_hosted(&self) -> bool {
        self.compat == Compat::Hosted
    }

    /// The model that the flags describe, with its fitted files as they are now.
    pub fn model(&self) -> Result<ModelSettings> {
        let each =
            |given: &[String]| -> Vec<_> { given.iter().flat_map(|text| split_at_commas(text)).collect() };
        Ok(ModelSettings {
            name: None,
            sources: each(&self.models),
            layout: self.layout.clone(),
            temperatures: by_type(&self.temperatures),
            max_tokens: self.limits.max_tokens,
            precision: self.precision,
            fitted: fitted::read(&each(&self.fitted))?,
        })
    }

    pub fn settings(&self, named_models: Vec<ModelSettings>) -> Result<Settings> {
        let usual_max_questions = if self.is_hosted() { MOST_QUESTIONS } else { MAX_QUESTIONS };
        Ok(Settings {
            models: [self.model()?].into_iter().chain(named_models).collect(),
            build: env!("BUILD_ID").into(),
            device: self.device,
            threads: self.threads,
            max_questions: self.limits.max_questions.unwrap_or(usual_max_questions),
            max_rows: self.limits.max_rows,
            memory_cap: self.limits.memory_cap,
            plain_ops: self.plain_ops,
            bf16: self.bf16,
            profile: self.profile,
            prefix_cache: self.prefix_cache,
            ..Settings::default()
        })
    }

    pub fn access(&self) -> Result<Access> {
        let api_key = match env::var("GAVEL_API_KEY") {
            Err(VarError::NotUnicode(_)) => bail!("GAVEL_API_KEY is not UTF-8"),
            key => key.ok(),
        };
        Ok(Access {
            api_key,
            api_key_file: self.api_key_file.clone(),
            operators: self.operators.clone(),
            no_auth: self.no_auth,
        })
    }

    pub fn config_with(&self, named_models: Vec<ModelSettings>) -> Result<Config> {
        let Self { limits, timeouts, .. } = self;
        let settings = self.settings(named_models)?;
        let usual_max_proxy_tokens =
            if self.is_hosted() { HOSTED_MAX_PROXY_TOKENS } else { MAX_PROXY_TOKENS };
        Ok(Config {
            host: self.host.clone(),
            port: self.port,
            control_socket: self.control_socket.clone(),
            access: self.access()?,
            decision_log: self.decision_log.clone(),
            backend: find_backend(self.backend.clone())?,
            rules: Rules {
                max_proxy_tokens: limits.max_input_proxy_tokens.unwrap_or(usual_max_proxy_tokens),
                max_questions: settings.max_questions,
                hosted: self.is_hosted(),
            },
            settings,
            max_body: usize::try_from(limits.max_body)?,
            max_queue: limits.max_queue,
            max_connections: limits.max_connections.unwrap_or(MIN_CONNECTIONS.max(2 * limits.max_queue)),
            request_timeout: timeouts.request_timeout,
            stall_timeout: timeouts.stall_timeout,
            header_timeout: timeouts.header_timeout,
            body_timeout: timeouts.body_timeout,
            idle_timeout: timeouts.idle_timeout,
        })
    }
}

/// Found once: after an upgrade in place, this program's own path no longer leads anywhere.
pub fn find_backend(given: Option<PathBuf>) -> Result<PathBuf> {
    let path = match given {
        Some(path) => std::path::absolute(path)?,
        None => env::current_exe()
            .context("cannot find this program; pass --backend")?
            .with_file_name("gavel-backend"),
    };
    ensure!(path.is_file(), "the backend {} is missing; {REBUILD_ADVICE}", path.display());
    Ok(path)
}

/// A variable cannot be given twice, so commas separate models or files too, except in a name that exists.
pub fn split_at_commas(given: &str) -> Vec<String> {
    if Path::new(given).exists() { vec![given.into()] } else { given.split(',').map(String::from).collect() }
}

/// A type's own temperature beats the general one, whichever came first.
fn by_type(given: &[(Option<QuestionType>, f64)]) -> BTreeMap<QuestionType, f64> {
    let last = |wanted| given.iter().rfind(|(kind, _)| *kind == wanted).map(|(_, value)| *value);
    QuestionType::ALL.into_iter().filter_map(|kind| Some((kind, last(Some(kind)).or(last(None))?))).collect()
}
