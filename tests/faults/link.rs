//! A backend that prints, or says on its link, what it should not.

use crate::harness::{Server, about, example};
use crate::{assert_each_gets_its_own_answer, run_beside_seven};

#[test]
fn half_a_line_a_reply_shaped_line_or_10_mb_on_its_stdout_and_stderr_has_no_effect() {
    let server = Server::scripted().start();
    for cue in ["print-half-line 99", "print-reply 99", "print-flood 99"] {
        let (cued, good) = run_beside_seven(&server, cue);
        assert_each_gets_its_own_answer(good.into_iter().chain([(99, cued)]).collect());
    }
    server.wait_for_recovery(&[]);
    assert!(server.log().len() < 1 << 20, "the flood reached the log");
}

#[test]
fn a_wrong_id_garbage_or_an_endless_line_on_the_link_replaces_it_and_no_caller_gets_anothers_answer() {
    for (cue, cause) in [
        ("wrong-id", "protocol"),
        ("garbage", "protocol"),
        ("endless-line", "protocol"),
        ("out-of-turn", "protocol"),
        ("close-link", "crash"),
    ] {
        let server = Server::scripted().start();
        let (mut cued, good) = run_beside_seven(&server, cue);
        cued.reply().error(503, "engine_unavailable");
        assert_each_gets_its_own_answer(good);
        server.wait_for_recovery(&[cause, cause]);
    }
}

#[test]
fn a_second_answer_to_one_job_replaces_it() {
    let server = Server::scripted().start();
    let (cued, good) = run_beside_seven(&server, "answer-twice 99");
    assert_each_gets_its_own_answer(good.into_iter().chain([(99, cued)]).collect());
    server.wait_for_recovery(&["protocol"]);
}

#[test]
fn a_missing_answer_or_nan_gets_500_for_that_request_alone() {
    let server = Server::scripted().start();
    for cue in ["missing", "short", "nan", "unnormalised"] {
        let (mut cued, good) = run_beside_seven(&server, cue);
        cued.reply().error(500, "internal");
        assert_each_gets_its_own_answer(good);
    }
    server.ask(&about("nan")).error_saying(500, "internal", "questions.route");
    server.ask(&example()).ok();
    server.wait_for_recovery(&[]);
}
