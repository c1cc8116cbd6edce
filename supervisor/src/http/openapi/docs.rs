//! `GET /docs`: the OpenAPI document as a page for people. It needs no script.

use minijinja::Environment;
use serde_json::Value;

use crate::http::page::Page;

pub(super) fn render(document: &Value) -> Page {
    // The name's ending has the engine escape every value.
    let html = Environment::new().render_named_str("docs.html", include_str!("docs.html"), document);
    Page::new(&html.expect("the template fits the document"), include_str!("docs.css"), "")
}
