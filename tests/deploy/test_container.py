"""The Dockerfile and the compose file, as far as they can be checked without a container engine."""

import json
import os
import re
import shutil
from fnmatch import fnmatch
from pathlib import Path

import yaml
from support import GAVEL, MODEL, OPS, REPOSITORY, run


def test_the_dockerfile_passes_hadolint():
    assert run("hadolint", REPOSITORY / "Dockerfile") == ""


def test_the_build_context_holds_every_source_of_both_programs():
    allowed = re.findall(r"^!(.*)", (REPOSITORY / ".dockerignore").read_text(), re.MULTILINE)
    # Beside each program, cargo writes a `.d` file that lists what the program was built from.
    lists = list(GAVEL.parent.glob("gavel*.d"))
    assert lists, f"this test needs a build of this checkout, and {GAVEL.parent} holds no gavel*.d"
    listed = [name for path in lists for name in path.read_text().split()[1:]]
    sources = {str(Path(name).resolve().relative_to(REPOSITORY)) for name in listed}
    assert "src/main.rs" in sources
    for source in sources:
        assert any(fnmatch(source, rule) or source.startswith(f"{rule}/") for rule in allowed), source


def test_the_compose_file_is_valid_and_its_replicas_have_no_route_out(tmp_path):
    folder = shutil.copytree(OPS, tmp_path / "ops") / "compose"
    (folder / "secrets").mkdir(exist_ok=True)
    for secret in ("api-key", "grafana-password"):
        (folder / "secrets" / secret).write_text("secret")
    run("docker-compose", "config", "--quiet", cwd=folder, variables={"MODEL_DIR": str(MODEL)})
    compose = yaml.safe_load((folder / "compose.yaml").read_text())
    for service in compose["services"].values():
        for mount in service["volumes"]:
            assert not mount.startswith(".") or (folder / mount.split(":")[0]).exists(), mount
    replicas = re.findall(r"^server (.*):", (folder / "gavel-replicas.conf").read_text(), re.MULTILINE)
    assert len(replicas) == 2
    for replica in replicas:
        assert all(
            compose["networks"][name].get("internal") for name in compose["services"][replica]["networks"]
        )


def test_under_compose_nginx_takes_its_published_port_and_only_loopback_is_published():
    services = yaml.safe_load((OPS / "compose" / "compose.yaml").read_text())["services"]
    assert "./gavel-listen.conf:/etc/nginx/gavel-listen.conf:ro" in services["nginx"]["volumes"]
    [port] = re.findall(r"^listen (\d+);", (OPS / "compose" / "gavel-listen.conf").read_text(), re.MULTILINE)
    assert services["nginx"]["ports"] == [f"127.0.0.1:8080:{port}"]
    assert all(
        port.startswith("127.0.0.1:") for service in services.values() for port in service.get("ports", [])
    )


def test_under_compose_nginx_drains_for_as_long_as_the_replicas_and_finds_them_again():
    services = yaml.safe_load((OPS / "compose" / "compose.yaml").read_text())["services"]
    assert services["nginx"]["stop_signal"] == "SIGQUIT"
    assert services["nginx"]["stop_grace_period"] == services["gavel-1"]["stop_grace_period"]
    servers = re.findall(r"^server .*", (OPS / "compose" / "gavel-replicas.conf").read_text(), re.MULTILINE)
    assert len(servers) == int(services["gavel-1"]["environment"]["REPLICAS"])
    assert all(line.endswith(" resolve;") for line in servers)


def test_a_replica_takes_its_share_of_the_machine_unless_it_is_told_otherwise(tmp_path):
    (tmp_path / "gavel").symlink_to(GAVEL)

    def settings(**variables):
        variables["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        printed = run("sh", OPS / "compose" / "replica.sh", "--help", variables=variables)
        return dict(re.findall(r"GAVEL_(THREADS|MEMORY_CAP)=(\w+)", printed))

    alone = settings(REPLICAS="1")
    shared = settings(REPLICAS="2")
    assert int(shared["THREADS"]) == max(1, int(alone["THREADS"]) // 2)
    assert int(shared["MEMORY_CAP"].removesuffix("KiB")) == int(alone["MEMORY_CAP"].removesuffix("KiB")) // 2
    told = settings(REPLICAS="2", REPLICA_THREADS="3", REPLICA_MEMORY="5GiB")
    assert told == {"THREADS": "3", "MEMORY_CAP": "5GiB"}


def test_it_serves_as_the_image_would_without_root_a_writable_disk_or_a_network():
    image = (REPOSITORY / "Dockerfile").read_text().split(" AS cpu\n")[1]
    user, variables, check = (
        re.search(f"^{line}", image, re.MULTILINE)[1]
        for line in (r"USER (\d+)", "ENV (.*)", "HEALTHCHECK .* CMD (.*)")
    )
    health_check = " ".join(json.loads(check))
    session = f"""
        [ "$(id -u)" = {user} ] && [ "$(grep -c : /proc/net/dev)" = 1 ] || exit 2
        for folder in / /tmp /cache /model; do touch "$folder/x" 2>/dev/null && exit 3; done
        {health_check} 2>/dev/null && exit 4
        gavel serve --model /model --log-level warn >/dev/null &
        until {health_check} >/dev/null 2>&1; do kill -0 $! || exit 5; sleep 0.1; done
        gavel restart >/dev/null 2>&1 && gavel ask 'Is it late?' --state 'It is late.' && kill $! && wait $!
    """
    mounts = {"/model": MODEL} | {
        f"/opt/{name}": GAVEL.with_name(name) for name in ("gavel", "gavel-backend")
    }
    mounts |= {folder: folder for folder in ("/usr", "/bin", "/lib", "/lib64") if Path(folder).exists()}
    sandbox = (
        f"--unshare-all --unshare-user --uid {user} --gid {user} --cap-drop ALL --die-with-parent".split()
    )
    sandbox += [word for inside, outside in mounts.items() for word in ("--ro-bind", outside, inside)]
    sandbox += ["--proc", "/proc", "--dev", "/dev", "--dir", "/tmp", "--dir", "/cache", "--remount-ro", "/"]
    environment = ["env", "-i", "PATH=/opt:/usr/bin:/bin", "GAVEL_API_KEY=secret", *variables.split()]
    printed = run("bwrap", *sandbox, *environment, "sh", "-c", session)
    assert 0 < json.loads(printed.splitlines()[-1])["answers"]["answer"]["noul"] < 1
