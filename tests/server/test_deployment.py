"""The files in docker/, as far as they can be tried without a Docker engine or a cluster."""

import json
import os
import re
import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import veilmul
from support import zoo
from support.harness import listed_model, relative_error
from support.rig import BIN, ROOT, Process, free_port, run, tool
from veilmul_common import __version__
from veilmul_server.settings import ServerSettings

pytestmark = pytest.mark.slow

DOCKER = ROOT / "docker"
REQUIRED = "image=veilmul:cuda,configSecret=veilmul"


def instructions(stage):
    """(instruction, argument) for a stage of the Dockerfile, after those of its base."""
    text = re.sub(r"^#.*\n|\\\n", "", (DOCKER / "Dockerfile").read_text(), flags=re.M)
    base, body = re.search(
        rf"^FROM (\S+) AS {stage}\n(.*?)(?=^FROM|\Z)", text, re.M | re.S
    ).groups()
    own = [tuple(line.split(" ", 1)) for line in body.splitlines() if line]
    return own if ":" in base else instructions(base) + own


def argument(stage, instruction):
    (found,) = (given for name, given in instructions(stage) if name == instruction)
    return found


def commands(stage):
    return [given for name, given in instructions(stage) if name == "RUN"]


def variables(stage):
    lines = (given for name, given in instructions(stage) if name == "ENV")
    return dict(pair.split("=", 1) for line in lines for pair in shlex.split(line))


def port(setting):
    return int(variables("runtime")[f"VEILMUL_{setting}"].split(":")[1])


def rendered(tmp_path, values):
    helm, chart, given = tool("helm"), DOCKER / "chart", ("--set", f"{REQUIRED},{values}")
    run(helm, "lint", "--strict", chart, *given)
    text = run(helm, "template", "veilmul", chart, *given).stdout
    (tmp_path / "all.yaml").write_text(text)
    run(BIN / "kubernetes-validate", "--strict", tmp_path / "all.yaml")
    return {resource["kind"]: resource["spec"] for resource in yaml.safe_load_all(text)}


def test_the_dockerfile_passes_its_linter_and_runs_as_no_root():
    assert run(tool("dockerfile-utils"), "lint", DOCKER / "Dockerfile").stdout == ""
    for stage in ("cpu", "cuda"):
        assert argument(stage, "USER") == "10001:10001"
        assert variables(stage)["VEILMUL_DEVICE"] == stage
        assert argument(stage, "COPY").startswith(f"--from={stage}-build ")


def test_only_the_cuda_image_has_what_triton_needs():
    for stage in ("cpu", "cuda"):
        assert any("gcc libc6-dev" in line for line in commands(stage)) == (stage == "cuda")
    assert Path(variables("cuda")["TRITON_CACHE_DIR"]).parent == Path(variables("cuda")["TMPDIR"])


def test_the_compose_file_is_valid_and_locked_down():
    command = tool("docker-compose"), "-f", DOCKER / "compose.yaml", "--profile=*", "config"
    printed = run(*command, "--format=json", env=os.environ | {"RUN_AS": "1000:1000"}).stdout
    services = json.loads(printed)["services"]
    assert services.keys() == {"cpu", "cuda"}
    for name, service in services.items():
        assert (service["build"]["target"], service["read_only"]) == (name, True)
        assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()
        assert port("LISTEN") in [published["target"] for published in service["ports"]]
        writable = [mount["target"] for mount in service["volumes"] if not mount.get("read_only")]
        assert writable == [variables(name)["TMPDIR"]]


def test_the_chart_for_gpus_with_autoscaling(tmp_path):
    chart = rendered(tmp_path, "autoscaling.enabled=true,modelsClaim=bundles")
    (container,) = chart["Deployment"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert container["securityContext"]["readOnlyRootFilesystem"]
    for probe in ("startup", "readiness", "liveness"):
        assert container[f"{probe}Probe"]["grpc"]["port"] == port("HEALTH_LISTEN")
    assert {"name": "grpc", "containerPort": port("LISTEN")} in container["ports"]
    read_only = {mount["mountPath"]: mount.get("readOnly") for mount in container["volumeMounts"]}
    assert read_only["/models"]
    assert not read_only[variables("cuda")["TMPDIR"]]
    assert "replicas" not in chart["Deployment"]
    metric = chart["HorizontalPodAutoscaler"]["metrics"][0]["pods"]["metric"]
    assert metric == {"name": "veilmul_queue_depth"}
    described = yaml.safe_load((DOCKER / "chart/Chart.yaml").read_text())
    assert described["appVersion"] == __version__


def test_the_chart_for_cpus_gives_settings_that_the_server_takes(tmp_path, monkeypatch):
    chart = rendered(tmp_path, "gpus=0,memoryGiB=8,settings.queue_limit=1000000")
    (container,) = chart["Deployment"]["template"]["spec"]["containers"]
    assert "nvidia.com/gpu" not in container["resources"]["limits"]
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    settings = ServerSettings()
    assert len(settings.model_fields_set) == len(container["env"])
    assert (settings.device_memory, settings.queue_limit) == (4 << 30, 1_000_000)
    assert "set image" in run(tool("helm"), "template", DOCKER / "chart", status=1).stderr


def test_the_images_own_commands_install_start_and_check_a_server(tmp_path):
    """A folder stands for the image's root, and loopback for its network."""
    root = tmp_path / "root"

    def moved(text):
        text = re.sub(r"0\.0\.0\.0:\d+", lambda _: f"127.0.0.1:{free_port()}", text)
        return re.sub(r"/(opt/veilmul|etc/veilmul|models|scratch)", rf"{root}/\1", text)

    source = tmp_path / "source"
    source.mkdir()
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M):
        (shutil.copytree if name.endswith("/") else shutil.copy)(ROOT / name, source / name)
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    building = outside | dict(
        re.findall(r"^ARG (\w+)=(.*)", (DOCKER / "Dockerfile").read_text(), re.M)
    )
    building["PATH"] = moved(variables("source")["PATH"]).replace("$PATH", f"{BIN}:{os.defpath}")
    building["TORCH_INDEX"] = ""  # CI reaches pip's own index and no other
    building["PIP_COMPILE"] = "false"  # compiling all of torch ahead takes most of the time
    for command in commands("cpu-build"):
        run("sh", "-c", moved(command), cwd=source, env=building)
    shutil.rmtree(source)

    def inside(stage):
        given = variables(stage).items()
        return {name: moved(value).replace("$PATH", os.defpath) for name, value in given}

    def files_outside_scratch():
        files = (file for file in root.rglob("*") if not file.is_relative_to(root / "scratch"))
        return {file: file.lstat().st_mtime_ns for file in files if not file.is_dir()}

    (root / "scratch").mkdir()
    zoo.publish(zoo.small(), root / "models/small")
    start = json.loads(argument("cpu", "ENTRYPOINT"))
    check = json.loads(argument("cpu", "HEALTHCHECK").partition("CMD")[2])
    options = {"env": inside("cpu"), "cwd": root}
    printed = run(*start, "init", root / "etc/veilmul", **options).stdout
    reach = {"ca": root / "etc/veilmul/ca.pem", "token": re.search("token='(.*)'", printed)[1]}
    before = files_outside_scratch()
    run(*check, status=1, **options)
    with Process(*start, **options) as server:
        with veilmul.connect(server.address, level=1, **reach) as client:
            run(*check, **options)
            np.testing.assert_allclose(client.upload([[2.0]])([3.0]), [6.0])
            x, local = torch.ones(2, 6), zoo.small().module.requires_grad_(False)
            for unchecked in (False, True):
                assert (
                    relative_error(listed_model(client, "small", unchecked=unchecked)(x), local(x))
                    < 1e-3
                )
        server.popen.send_signal(signal.SIGTERM)
        assert server.wait() == 0
    assert files_outside_scratch() == before
    without_gpus = inside("cuda") | {"CUDA_VISIBLE_DEVICES": ""}
    assert "finds no such GPU" in run(*start, env=without_gpus, status=2).stderr
    shutil.rmtree(root)  # a gigabyte or more
