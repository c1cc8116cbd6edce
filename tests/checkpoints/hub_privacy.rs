//! Where requests and the token go: redirects, proxies, and the variables of Hugging Face's own client.

use std::fs;

use crate::harness::{assert_contains, printed};
use crate::mock_hub::MockHub;

const TOKEN: (&str, &str) = ("HF_TOKEN", "hf_secret");
const BEARER: &str = "Bearer hf_secret";

/// Gives what a pull printed, as the error if it failed.
fn pull(hub: &MockHub, variables: &[(&str, &str)]) -> Result<String, String> {
    let output = hub.command("pull acme/tiny").envs(variables.iter().copied()).output().unwrap();
    if output.status.success() { Ok(printed(&output)) } else { Err(printed(&output)) }
}

/// Asserts that there have been requests since the last call, and that all had this value of a header.
#[track_caller]
fn assert_all_sent(server: &MockHub, header: &str, expected: Option<&str>) {
    let values = server.take_headers(header);
    assert!(!values.is_empty() && values.iter().all(|value| value.as_deref() == expected), "{values:?}");
}

#[test]
fn only_the_endpoint_s_origin_gets_the_token_on_any_hop() {
    let hub = MockHub::serving("decider");
    let storage = MockHub::serving("decider");
    // Each redirects within itself, and the hub then to the other.
    hub.state().redirects =
        vec![("/acme", "/moved/acme".into()), ("/moved", format!("{}/first", storage.url))];
    storage.state().redirects = vec![("/first", "/second".into()), ("/second", storage.url.clone())];
    pull(&hub, &[TOKEN]).unwrap();
    assert!(storage.state().requests.iter().any(|(path, _)| path.starts_with("/acme/tiny/resolve/")));
    assert_all_sent(&hub, "authorization", Some(BEARER));
    assert_all_sent(&storage, "authorization", None);
}

#[test]
fn a_download_resumes_through_a_redirect() {
    let hub = MockHub::serving("decider");
    let storage = MockHub::serving("decider");
    hub.state().redirects = vec![("/acme", format!("{}/acme", storage.url))];
    storage.state().cut_at = Some(100_000);
    pull(&hub, &[]).unwrap_err();
    storage.state().cut_at = None;
    pull(&hub, &[]).unwrap();
    assert_eq!(storage.state().requests.last().unwrap().1, 100_000);
}

#[test]
fn a_token_that_no_header_can_hold_is_not_printed() {
    let log = pull(&MockHub::serving("decider"), &[("HF_TOKEN", "hf_secret\nsecond line")]).unwrap_err();
    assert!(!log.contains("hf_secret"), "{log}");
}

#[test]
fn the_token_s_older_variable_counts_after_the_newer_and_before_the_file() {
    let hub = MockHub::serving("decider");
    fs::write(hub.home().join("token"), "hf_saved").unwrap();
    let older = ("HUGGING_FACE_HUB_TOKEN", "hf_older");
    for (variables, sent) in
        [(&[][..], "Bearer hf_saved"), (&[older], "Bearer hf_older"), (&[older, TOKEN], BEARER)]
    {
        pull(&hub, variables).unwrap();
        assert_all_sent(&hub, "authorization", Some(sent));
    }
}

#[test]
fn no_token_is_sent_if_implicit_tokens_are_disabled() {
    let hub = MockHub::serving("decider");
    fs::write(hub.home().join("token"), "hf_saved").unwrap();
    let disabled = ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "True");
    hub.state().gate = Some("hf_secret");
    assert_contains(&pull(&hub, &[disabled, TOKEN]).unwrap_err(), "without HF_HUB_DISABLE_IMPLICIT_TOKEN");
    hub.state().gate = None;
    pull(&hub, &[disabled]).unwrap();
    assert_all_sent(&hub, "authorization", None);
}

#[test]
fn transformers_offline_forbids_the_network_unless_the_hub_s_own_variable_allows_it() {
    let hub = MockHub::serving("decider");
    let offline = ("TRANSFORMERS_OFFLINE", "1");
    assert_contains(&pull(&hub, &[offline]).unwrap_err(), "TRANSFORMERS_OFFLINE is set");
    assert_eq!(hub.state().requests, []);
    pull(&hub, &[offline, ("HF_HUB_OFFLINE", "0")]).unwrap();
    hub.state().requests.clear();
    pull(&hub, &[offline]).unwrap();
    assert_eq!(hub.state().requests, []);
}

#[test]
fn the_cache_s_older_variable_counts_after_the_newer_and_both_are_expanded() {
    let hub = MockHub::serving("decider");
    let older = ("HUGGINGFACE_HUB_CACHE", "$HF_HOME/older");
    let newer = ("HF_HUB_CACHE", "${HF_HOME}/newer");
    for (variables, folder) in [(&[older][..], "older"), (&[older, newer], "newer")] {
        // Were a variable not expanded, its folder would appear in the working directory.
        let mut command = hub.command("pull acme/tiny");
        let output = command.current_dir(hub.home()).envs(variables.iter().copied()).output().unwrap();
        assert!(hub.home().join(folder).join("models--acme--tiny").is_dir(), "{}", printed(&output));
    }
    assert!(!hub.cached("").exists());
}

#[test]
fn a_hub_that_no_proxy_exempts_is_reached_directly() {
    let hub = MockHub::serving("decider");
    let proxy = MockHub::serving("decider");
    let by_proxy = ("HTTP_PROXY", proxy.url.as_str());
    pull(&hub, &[by_proxy, ("NO_PROXY", "other.test, 127.0.0.1:1")]).unwrap_err();
    assert!(proxy.state().requests[0].0.starts_with(&hub.url));

    proxy.state().requests.clear();
    let with_port = hub.url.trim_start_matches("http://");
    for exempt in ["*", "other.test, *", "other.test, 127.0.0.1", "127.0.0.0/8", with_port] {
        for name in ["NO_PROXY", "no_proxy"] {
            pull(&hub, &[TOKEN, by_proxy, (name, exempt)]).unwrap();
            assert_eq!(proxy.state().requests, [], "{name}={exempt}");
        }
    }
}

#[test]
fn a_proxy_gets_its_login_and_a_tunnel_hides_the_token_from_it() {
    let hub = MockHub::serving("decider");
    let proxy = MockHub::serving("decider");
    let with_login = proxy.url.replace("://", "://ann:p%40ss@");
    // This is `ann:p@ss` in base 64.
    let login = "YW5uOnBAc3M=";
    pull(&hub, &[("HTTP_PROXY", &with_login)]).unwrap_err();
    assert_all_sent(&proxy, "proxy-authorization", Some(&format!("Basic {login}")));

    let secure = hub.url.replace("http:", "https:");
    pull(&hub, &[TOKEN, ("HF_ENDPOINT", &secure), ("HTTPS_PROXY", &with_login)]).unwrap_err();
    let tunnel = proxy.state().heads[0].join("\n");
    assert!(tunnel.starts_with("CONNECT ") && tunnel.contains(login), "{tunnel}");
    assert_all_sent(&proxy, "authorization", None);
    assert_eq!(hub.state().requests, []);
}

#[test]
fn a_proxy_that_cannot_be_used_is_not_gone_round() {
    let hub = MockHub::serving("decider");
    let log = pull(&hub, &[("ALL_PROXY", &hub.url.replace("http://", "socks5://ann:secret@"))]).unwrap_err();
    assert_contains(&log, "give one as http://HOST:PORT");
    assert!(!log.contains("secret"), "{log}");
    assert_eq!(hub.state().requests, []);
}
