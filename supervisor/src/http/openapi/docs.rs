//! `GET /docs`: the OpenAPI document as a page for people. It needs no script.

use minijinja::Environment;
use serde_json::Value;

use crate::http::page::Page;

/// `root` leads from the page's own address to the server's `/`.
pub(super) fn render(mut document: Value, root: &str) -> Page {
    document["root"] = root.into();
    // The name's ending has the engine escape every value.
    let html = Environment::new().render_named_str("docs.html", include_str!("docs.html"), &document);
    Page::new(&html.expect("the template fits the document"), include_str!("docs.css"), "")
}
