//! `GET /`: the dashboard and the playground. The page holds no data, so it needs no key.

use std::sync::LazyLock;

use super::page::Page;

/// Each file uses only those before it, until the page has loaded.
const SCRIPT: &str = concat!(
    include_str!("common.js"),
    include_str!("json.js"),
    include_str!("syntax.js"),
    include_str!("request.js"),
    include_str!("examples.js"),
    include_str!("form.js"),
    include_str!("drafts.js"),
    include_str!("snippets.js"),
    include_str!("answers.js"),
    include_str!("playground.js"),
    include_str!("key.js"),
    include_str!("heads.js"),
    include_str!("restarts.js"),
    include_str!("watch.js"),
);

pub(super) fn page() -> Page {
    static PAGE: LazyLock<Page> =
        LazyLock::new(|| Page::new(include_str!("page.html"), include_str!("page.css"), SCRIPT));
    PAGE.clone()
}
