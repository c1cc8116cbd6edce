//! The HTTP API and the commands, on the real front.

mod accounts;
mod answers;
mod auth;
mod bodies;
mod commands;
mod crowds;
#[path = "../harness/mod.rs"]
mod harness;
mod operators;
mod routes;
mod starting;
mod variables;
