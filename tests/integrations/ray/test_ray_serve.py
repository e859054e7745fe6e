"""The server as a Ray Serve application, through Ray's proxy on two nodes."""

import contextlib
import json
import os
import re
import secrets
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import httpx2
import openai
import psutil
import pytest
import yaml
from ray import serve
from two_nodes import PATIENCE, from_the_manual, wait_for

import nxgraph as nx
from nxgraph.integrations.ray import application, build

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]

URL, KEY = "http://127.0.0.1:8000", secrets.token_hex(16)
BATCH, QUEUE = 8, 12  # Both are more than the 5 requests that Ray gives a replica by default.
SECRET_PROMPT = secrets.token_hex(8)
ENDLESS = dict(model="tiny", prompt="a", max_tokens=250_000, logit_bias={"65": 100}, stream=True)


def request(method, path, *, key=KEY, session=None, headers=(), **more):
    headers = {"Authorization": key and f"Bearer {key}", "X-Session-Id": session, **dict(headers)}
    headers = {name: value for name, value in headers.items() if value}
    return httpx2.request(method, URL + path, headers=headers, timeout=PATIENCE, trust_env=False, **more)


def complete(**more):
    return request("POST", "/v1/completions", json=dict(model="tiny", prompt="abc", max_tokens=5), **more)


def client(session):
    http = httpx2.Client(trust_env=False, timeout=PATIENCE)
    headers = {"X-Session-Id": session}
    return openai.OpenAI(
        base_url=f"{URL}/v1", api_key=KEY, max_retries=0, default_headers=headers, http_client=http
    )


def metric(session, name):
    text = request("GET", "/metrics", session=session).text
    return sum(map(float, re.findall(rf"^{name} (\S+)$", text, re.MULTILINE)))


def dashboard(path):
    headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    response = httpx2.get(f"http://127.0.0.1:8265{path}", headers=headers, timeout=PATIENCE, trust_env=False)
    return response.raise_for_status()


def replicas():
    """The node of each running replica, by its process id."""
    applications = dashboard("/api/serve/applications/").json()["applications"]
    found = applications.get("default", {}).get("deployments", {}).get("nxgraph", {}).get("replicas", [])
    return {each["pid"]: each["node_id"] for each in found if each["state"] == "RUNNING"}


def who_answers(session=None):
    """When the replica made its metrics, to the microsecond. Both processes may start in one clock tick."""
    times = re.findall(
        r"^\w+_created\S* (\S+)$", request("GET", "/metrics", session=session).text, re.MULTILINE
    )
    return min(times, key=float, default=None)


def sessions():
    """A session id for each of the two replicas."""
    found = {}

    def try_another():
        session = secrets.token_hex(4)
        found[who_answers(session)] = session
        found.pop(None, None)  # The proxy has tried a replica that died.
        return len(found) == 2

    wait_for(try_another)
    return list(found.values())


@pytest.fixture(scope="module", autouse=True)
def serve_ends(cluster):
    yield
    serve.shutdown()


class TestWithKeys:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def service(cluster, folder):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("NXGRAPH_API_KEY", f"other,{KEY}")  # The nodes started without it.
            limits = dict(max_queue=QUEUE, max_body_bytes=10000)
            promptly = dict(health_check_period_s=1, graceful_shutdown_wait_loop_s=0.2)
            options = dict(resources={"seat": 1}, limits=limits, max_batch=BATCH, deployment=promptly)
            app = application(folder, num_replicas=2, **options)
        serve.run(app)
        yield
        serve.delete("default")

    def test_every_replica_needs_the_key_and_equals_the_library(self, model):
        assert len(set(replicas().values())) == 2
        chat = [{"role": "user", "content": SECRET_PROMPT}]
        expected = model.generate(chat, max_new_tokens=20, temperature=1, seed=3).text
        asked = dict(model="tiny", messages=chat, max_tokens=20, temperature=1, seed=3)
        for session in sessions():
            for key in (None, "wrong"):
                assert complete(key=key, session=session).json()["error"]["code"] == "invalid_api_key"
            assert request("GET", "/health", key=None, session=session).status_code == 200
            create = client(session).chat.completions.create
            assert create(**asked).choices[0].message.content == expected
            chunks = create(**asked, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
            assert create(**asked).usage.prompt_tokens_details.cached_tokens >= 16

    def test_requests_spread_over_the_replicas_and_a_session_stays_on_one(self):
        first, second = ({who_answers(session) for _ in range(5)} for session in sessions())
        assert len(first) == len(second) == 1
        assert {who_answers() for _ in range(40)} == first | second

    def test_a_replica_fills_its_queue_refuses_more_and_frees_what_clients_leave(self):
        session = sessions()[0]
        aborted = metric(session, 'nxgraph_choices_total{finish_reason="aborted"}')
        with contextlib.ExitStack() as streams:
            started = [
                streams.enter_context(client(session).completions.create(**ENDLESS)) for _ in range(QUEUE)
            ]
            assert all(next(stream).choices[0].text for stream in started[:BATCH])
            assert metric(session, "nxgraph_queue_choices") == QUEUE
            refused = complete(session=session)
            assert (refused.status_code, refused.json()["error"]["code"]) == (429, "rate_limit_exceeded")
            assert request("GET", "/health", session=session).status_code == 200
        wait_for(lambda: metric(session, 'nxgraph_choices_total{finish_reason="aborted"}') == aborted + QUEUE)
        wait_for(lambda: metric(session, r'nxgraph_cache_pages{pool="0",state="held"}') == 0)

    def test_a_client_that_leaves_before_its_answer_cancels_it(self):
        session = sessions()[0]
        aborted = metric(session, 'nxgraph_choices_total{finish_reason="aborted"}')
        headers = {
            "Authorization": f"Bearer {KEY}",
            "X-Session-Id": session,
            "Content-Type": "application/json",
        }
        with contextlib.closing(HTTPConnection("127.0.0.1", 8000)) as connection:
            connection.request(
                "POST", "/v1/completions", json.dumps(ENDLESS | {"stream": False, "n": 8}), headers
            )
            wait_for(lambda: metric(session, 'nxgraph_cache_pages{pool="0",state="held"}') >= 8)
        wait_for(lambda: metric(session, "nxgraph_queue_choices") == 0)
        assert metric(session, 'nxgraph_choices_total{finish_reason="aborted"}') > aborted

    def test_bad_input_gets_openais_errors(self):
        as_json = {"Content-Type": "application/json"}
        for status, content in [(400, b"{"), (413, b" " * 10001), (413, iter([b" " * 6000] * 2))]:
            response = request("POST", "/v1/completions", headers=as_json, content=content)
            assert response.status_code == status and response.json()["error"]["message"]

    def test_the_service_recovers_from_killed_replicas_and_a_killed_node(self, cluster, model):
        expected = model.generate("abc", max_new_tokens=5).text

        def answers():
            asked = dict(model="tiny", prompt="abc", max_tokens=5, temperature=0)
            responses = [request("POST", "/v1/completions", json=asked) for _ in range(8)]
            return all(
                each.is_success and each.json()["choices"][0]["text"] == expected for each in responses
            )

        killed = replicas()
        with client(sessions()[0]).completions.create(**ENDLESS) as stream:
            next(stream)
            for pid in killed:
                os.kill(pid, signal.SIGKILL)
            with pytest.raises((openai.APIConnectionError, httpx2.TransportError)):  # It must not seem whole.
                list(stream)
        wait_for(answers)
        wait_for(lambda: len(replicas().keys() - killed.keys()) == 2)
        before = replicas()
        cluster.kill_second()
        wait_for(answers)
        cluster.add_second()
        wait_for(lambda: len(now := replicas()) == 2 and now != before)
        for session in sessions():
            assert complete(session=session).status_code == 200
            assert complete(session=session, key=None).status_code == 401

    def test_keys_and_prompts_stay_out_of_logs_and_the_dashboard(self, cluster):
        assert request("POST", "/v1/completions", json=dict(model="tiny", prompt=SECRET_PROMPT)).is_success
        logs = [path for path in cluster.root.glob("ray/session_2*/logs/**/*") if path.is_file()]
        assert any(b"/v1/completions" in path.read_bytes() for path in logs)
        pages = [
            "/api/serve/applications/",
            "/api/jobs/",
            "/api/v0/actors?detail=1",
            "/api/v0/tasks?detail=1",
        ]
        texts = {path: path.read_bytes() for path in logs} | {page: dashboard(page).content for page in pages}
        secret = re.compile(f"{KEY}|{SECRET_PROMPT}".encode())
        assert [place for place, text in texts.items() if secret.search(text)] == []

    def test_a_stopping_replica_finishes_its_requests(self, model):
        create, pids = client(sessions()[0]).completions.create, list(replicas())
        with ThreadPoolExecutor(1) as thread:
            with create(**ENDLESS, n=BATCH):  # It fills the batch, so the next request waits.
                waiting = create(model="tiny", prompt="abc", max_tokens=9, temperature=0, stream=True)
                deleted = thread.submit(serve.delete, "default")
                wait_for(lambda: sum(map(psutil.pid_exists, pids)) == 1)  # The idle one has gone.
            text = "".join(chunk.choices[0].text for chunk in waiting)
            assert text == model.generate("abc", max_new_tokens=9).text
            deleted.result()


class TestWithoutKeys:
    @pytest.fixture(autouse=True)
    def deleted_afterwards(self):
        yield
        serve.delete("default")

    def test_the_manuals_service_answers_only_programs_on_this_machine(self, folder):
        exec(from_the_manual("py", folder)[1], {})
        assert complete(key=None).status_code == 200
        # The proxy believes a program on its own machine that says whose request it forwards.
        for header in [
            ("Origin", "http://example.com"),
            ("Host", "example.com"),
            ("X-Forwarded-For", "192.0.2.1"),
        ]:
            assert complete(key=None, headers=[header]).status_code == 403

    def test_serve_run_sends_the_shells_key(self, folder):
        (command,) = (block for block in from_the_manual("sh", folder) if block.startswith("serve run"))
        arguments = [*shlex.split(command)[1:-1], "max_length=64", "name=tiny", "--non-blocking"]
        serve_command(*arguments, NXGRAPH_API_KEY=KEY)
        assert request("GET", "/v1/models").json()["data"][0]["max_model_len"] == 64
        assert complete(key=None).status_code == 401

    def test_a_config_is_not_served_without_keys_by_mistake(self, folder, tmp_path):
        def deploy(**args):
            config = yaml.safe_load(from_the_manual("yaml", folder)[0]) | {
                "http_options": {"host": "127.0.0.1"}
            }
            config["applications"][0]["args"] |= dict(backend="cpu", compiled=None, num_replicas=1, **args)
            (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
            serve_command("deploy", tmp_path / "serve.yaml", NXGRAPH_API_KEY=KEY)

        deploy()
        wait_for(lambda: serve.status().applications["default"].status == "DEPLOY_FAILED")
        assert "before `ray start` on every node" in serve.status().applications["default"].message
        deploy(keys=[])
        wait_for(lambda: complete(key=None).status_code == 200)


def serve_command(*arguments, **environment):
    command = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()", *arguments]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=PATIENCE)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({}, "name the model"),
        (dict(source="a/b", keys="sesame"), "put the keys in NXGRAPH_API_KEY"),
        (dict(source="a/b", num_replica="2"), "num_replica"),
        (dict(source="a/b", num_replicas="two"), "num_replicas must be a whole number"),
        (dict(source="a/b", limits='{"max_queu": 1}'), "did you mean max_queue"),
        (dict(source="a/b", allow_unauthenticated="no"), "must be True or False"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_runs(args, cause):
    with pytest.raises(nx.Error, match=cause) as raised:
        build(args)
    assert "sesame" not in str(raised.value)
