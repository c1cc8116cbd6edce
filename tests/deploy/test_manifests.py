"""The systemd unit, the Kubernetes manifests and the scripts, against their own checkers."""

import re
import shutil

import yaml
from support import GAVEL, OPS, REPOSITORY, run

KUBERNETES = OPS / "kubernetes"
RESOURCES = [
    KUBERNETES / name for name in yaml.safe_load((KUBERNETES / "kustomization.yaml").read_text())["resources"]
]


def test_the_unit_verifies_and_is_hardened(tmp_path):
    unit = tmp_path / "gavel@8081.service"
    unit.write_text(
        (OPS / "systemd" / "gavel@.service").read_text().replace("/usr/local/bin/gavel", str(GAVEL))
    )
    helper = shutil.copy(OPS / "systemd" / "gavel-nvidia.service", tmp_path)
    # It exits with 0 after a misspelt setting, so any output is a failure.
    assert run("systemd-analyze", "verify", unit, helper) == ""
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)


def test_the_unit_has_a_private_folder_for_a_decision_log_and_keeps_none_unless_asked():
    unit = (OPS / "systemd" / "gavel@.service").read_text()
    settings = [line for line in unit.splitlines() if not line.startswith("#")]
    assert {"LogsDirectory=gavel", "LogsDirectoryMode=0700"} <= set(settings)
    assert "GAVEL_DECISION_LOG=/var/log/gavel/" in unit
    assert not [line for line in settings if re.search("decision.log", line, re.IGNORECASE)]


def test_nvidias_modules_are_loaded_before_the_unit_and_outside_its_hardening():
    unit = (OPS / "systemd" / "gavel@.service").read_text()
    for relation in ("Wants", "After"):
        assert "gavel-nvidia.service" in re.findall(f"^{relation}=(.*)", unit, re.MULTILINE)[0].split()
    helper = (OPS / "systemd" / "gavel-nvidia.service").read_text()
    assert "modprobe nvidia-uvm" in helper and "Type=oneshot" in helper
    assert not re.search(r"^(User|NoNewPrivileges|Protect\w+)=", helper, re.MULTILINE)


def test_the_manifests_fit_the_schemas_of_the_oldest_and_a_recent_kubernetes():
    report = run("kubernetes-validate", "--strict", "-k", "1.32", "-k", "1.36", *RESOURCES)
    assert report.count("passed for resource") == 2 * len(RESOURCES), report


def test_the_manifests_name_one_another_rightly():
    specs = {item["kind"]: item["spec"] for item in (yaml.safe_load(path.read_text()) for path in RESOURCES)}
    labels = specs["Deployment"]["template"]["metadata"]["labels"]
    assert specs["Service"]["selector"] == specs["PodDisruptionBudget"]["selector"]["matchLabels"] == labels
    rule = yaml.safe_load((OPS / "prometheus" / "adapter.yml").read_text())["rules"]["custom"][0]
    assert specs["HorizontalPodAutoscaler"]["metrics"][0]["pods"]["metric"]["name"] == rule["name"]["as"]


def test_every_variable_that_a_deployment_sets_is_one_that_the_server_reads():
    files = [REPOSITORY / "Dockerfile", *OPS.glob("*/*.yaml"), *OPS.glob("*/*.service"), *OPS.glob("*/*.sh")]
    used = {name for path in files for name in re.findall(r"GAVEL_\w+", path.read_text())}
    assert used and used <= set(re.findall(r"GAVEL_\w+", run(GAVEL, "serve", "--help")))


def test_the_scripts_pass_shellcheck():
    scripts = [path for path in (REPOSITORY / "scripts").iterdir() if re.match(r"#!.*sh\n", path.read_text())]
    scripts += OPS.glob("*/*.sh")
    run("shellcheck", "--severity=warning", "--external-sources", *scripts, cwd=REPOSITORY)
