//! Why a request did not become rows.

#[derive(Debug, thiserror::Error)]
pub enum PromptError {
    /// The request is refused, and more memory would not change that.
    #[error(transparent)]
    Refused(#[from] gavel_protocol::Error),
    /// The same request may pass with a larger [`Allowance`](super::Allowance).
    #[error("writing the request's prompts would take more memory than is allowed")]
    NeedsMemory,
}
