"""The Prometheus rules and the Grafana dashboard, against promtool and against what the server exports."""

import json
import re

import pytest
import yaml
from support import EMBEDDER, OPS, TEAM, TICKET, run, serving

PROMETHEUS = OPS / "prometheus"
RULES = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((OPS / "grafana" / "gavel.json").read_text())["panels"]


def panel_queries():
    targets = [target for panel in PANELS if panel["type"] != "row" for target in panel["targets"]]
    return [re.sub(r"\$__\w+", "5m", target["expr"]) for target in targets]


def adapter_query():
    query = yaml.safe_load((PROMETHEUS / "adapter.yml").read_text())["rules"]["custom"][0]["metricsQuery"]
    return query.replace("<<.GroupBy>>", "pod").replace("<<.LabelMatchers>>", 'pod="a"')


@pytest.fixture(scope="module")
def exported(head, tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "decisions.jsonl"
    with serving("--fitted", head, "--decision-log", log, model=EMBEDDER) as server:
        request = {"state": "Where is my parcel?", "questions": json.loads(TEAM.read_text())}
        server.post("/v1/systemone", json=request).raise_for_status()
        server.post("/v1/systemone", json={})
        return server.get("/metrics").text


def test_every_alert_has_a_test_and_passes_it():
    tests = yaml.safe_load((PROMETHEUS / "alerts.test.yml").read_text())["tests"]
    checks = {
        (check["alertname"], "exp_alerts" in check) for test in tests for check in test["alert_rule_test"]
    }
    assert checks == {(rule["alert"], fires) for rule in RULES for fires in (True, False)}
    run("promtool", "test", "rules", PROMETHEUS / "alerts.test.yml")


@pytest.mark.parametrize("name", ["prometheus.yml", "kubernetes.yml"])
def test_the_scrape_configuration_is_valid(name, tmp_path):
    settings = yaml.safe_load((PROMETHEUS / name).read_text())
    # Debian builds promtool without Kubernetes discovery.
    settings["scrape_configs"][0].pop("kubernetes_sd_configs", None)
    (tmp_path / name).write_text(yaml.dump(settings))
    run("promtool", "check", "config", "--syntax-only", tmp_path / name)


def test_the_dashboards_and_the_autoscalers_queries_parse(tmp_path):
    rules = [
        {"record": f"q{at}", "expr": query} for at, query in enumerate([*panel_queries(), adapter_query()])
    ]
    (tmp_path / "rules.yml").write_text(yaml.dump({"groups": [{"name": "queries", "rules": rules}]}))
    assert f"{len(rules)} rules found" in run("promtool", "check", "rules", tmp_path / "rules.yml")


def test_the_heads_panels_give_shares_and_means(tmp_path):
    def series(name, step, **labels):
        pairs = {"instance": "a", "head": "h", "question": "q"} | labels
        written = ", ".join(f'{label}="{value}"' for label, value in pairs.items())
        return {"series": f"gavel_fitted_{name}{{{written}}}", "values": f"0+{step}x10"}

    def check(title, expected):
        [panel] = [panel for panel in PANELS if panel["title"] == title]
        query = panel["targets"][0]["expr"].replace("$__rate_interval", "5m").replace("$instance", ".*")
        samples = [
            {"labels": f'{{head="h", question="q"{more}}}', "value": value}
            for more, value in expected.items()
        ]
        return {"expr": query, "eval_time": "10m", "exp_samples": samples}

    # Each step is a whole number a second, so that the shares are exact.
    inputs = [
        series("answers_total", 60, answer="no"),
        series("answers_total", 180, answer="yes"),
        series("unfamiliar_total", 60),
        series("confidence_sum", 120),
        series("confidence_count", 240),
    ]
    checks = [
        check("Answers by option", {', answer="no"': 0.25, ', answer="yes"': 0.75}),
        check("Mean confidence", {"": 0.5}),
        check("Unfamiliar texts", {"": 0.25}),
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (tmp_path / "test.yml").write_text(yaml.dump({"tests": [test]}))
    run("promtool", "test", "rules", tmp_path / "test.yml")


def test_every_query_of_requests_covers_the_decision_routes_and_no_others():
    with serving() as server:
        paths = server.get("/openapi.json").json()["paths"]
    decisions = {path for path, methods in paths.items() if "post" in methods}
    queries = " ".join([*panel_queries(), *(rule["expr"] for rule in RULES)])
    selectors = re.findall(r"gavel_requests_total(\{.*?\})?", queries)
    assert decisions and selectors
    for selector in selectors:
        [pattern] = re.findall(r'route=~"(.*?)"', selector)
        # Prometheus anchors a pattern at both ends.
        assert {path for path in paths if re.fullmatch(pattern, path)} == decisions, selector


def test_a_key_with_no_name_scrapes_every_key_s_usage(tmp_path):
    (tmp_path / "keys").write_text("scraper-secret\nsales-secret # sales\n")
    with serving("--api-key-file", tmp_path / "keys") as server:
        as_sales = {"authorization": "Bearer sales-secret"}
        server.post("/v1/systemone", json=TICKET, headers=as_sales).raise_for_status()
        scraped = server.get("/metrics", headers={"authorization": "Bearer scraper-secret"}).text
    assert 'key="sales"' in scraped


def test_every_metric_and_label_that_they_name_is_exported(exported):
    labels = {}
    for name, pairs in re.findall(r"^(gavel_\w+)(\{.*\})? ", exported, re.MULTILINE):
        labels.setdefault(name, set()).update(re.findall(r'(\w+)="', pairs))
    for query in [*panel_queries(), adapter_query(), *(rule["expr"] for rule in RULES)]:
        names = re.findall(r"gavel_\w+", query)
        assert set(names) <= set(labels), query
        used = re.findall(r'(\w+)(?:=|!=|=~)"', query) + re.findall(
            r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))
        )
        assert set(used) <= {"instance", "job", "pod"}.union(*(labels[name] for name in names)), query
